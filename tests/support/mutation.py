"""Ways to spoil a file: by its bytes, by the values of its index, and by its pickle's opcodes."""

import copy
import io
import pickle
import pickletools
import zipfile

from hypothesis import strategies as st

ESCAPES = "\x1b]0;x\x07\x9b2J\u202e\r[bold red]"
NUMBERS = [-1, 0, 1, 2, 3, 7, 64, 65, 255, 4096, 2**20, 2**31 - 1, 2**32 - 1, 2**40, 2**49]
NUMBERS += [2**63 - 1, -(2**63), 2**64 - 1]
VALUES = [*NUMBERS, None, True, False, 1.0, float("nan"), "", ESCAPES, [], {}, [0], [[]], [1, 0]]
VALUES += [[2**40, 0], [2**31] * 3, [1] * 64, {ESCAPES: ESCAPES}]


def _position(draw, length):
    # Hypothesis favours small numbers, and the start of a file is the least interesting part.
    return draw(st.integers(0, 2**32)) * 2654435761 % length


def in_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at, other = (_position(draw, len(data) + 1) for _ in range(2))
        width = draw(st.sampled_from([1, 2, 4, 8]))
        match draw(st.sampled_from(["flip", "number", "number", "copy", "insert", "drop", "cut"])):
            case "flip" if at < len(data):
                data[at] ^= 1 << other % 8
            case "number":
                number = draw(st.sampled_from(NUMBERS)) % 256**width
                data[at : at + width] = number.to_bytes(width, "little")
            case "copy":
                data[at : at + width] = data[other : other + width]
            case "insert":
                data[at:at] = draw(st.binary(max_size=8) | st.just(ESCAPES.encode()))
            case "drop":
                del data[at : at + width]
            case "cut":
                del data[at:]
    return bytes(data)


def _slots(container):
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _slots(container[key])


def in_values(draw, document, words):
    """Changes dicts and lists in place. `words` are values that mean something in the format."""
    for _ in range(draw(st.integers(1, 3))):
        if not (slots := list(_slots(document))):
            return
        (parent, key), (donor, its_key) = (slots[_position(draw, len(slots))] for _ in range(2))
        old = parent[key]
        match draw(st.sampled_from(["alike", "alike", "any", "graft", "wrap", "drop", "repeat"])):
            case "alike" if isinstance(old, bytes):
                parent[key] = in_bytes(draw, old)
            case "alike" if isinstance(old, int):
                parent[key] = draw(st.sampled_from([old // 2, max(old - 1, -1), *NUMBERS]))
            case "alike" if isinstance(old, str):
                parent[key] = copy.deepcopy(draw(st.sampled_from(words)))
            case "alike" | "any":
                parent[key] = copy.deepcopy(draw(st.sampled_from(VALUES + words)))
            case "graft":
                parent[key] = copy.deepcopy(donor[its_key])
            case "wrap":
                parent[key] = [old]
            case "drop":
                del parent[key]
            case "repeat" if isinstance(parent, list):
                parent.insert(key, copy.deepcopy(old))
            case "repeat":
                parent[ESCAPES] = copy.deepcopy(old)


def split_opcodes(data, pickles):
    """The bytes of each opcode, and then whatever follows the pickles."""
    file = io.BytesIO(data)
    starts = [at for _ in range(pickles) for _, _, at in pickletools.genops(file)]
    starts.append(file.tell())
    return [data[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


_LITERALS = [pickle.dumps(value, 3)[2:-1] for value in [*VALUES, 10**5000, b"\xff", (), (2, 2)]]
_OPERATIONS = [op.code.encode("latin-1") for op in pickletools.opcodes if not op.arg]
_OPERATIONS += [b"h%c" % number for number in range(0, 120, 3)]
_OPERATIONS += [b"c" + ESCAPES.encode() + b"\nx\n", b"S'\\xff\\n'\n", b"S'\\\x1b'\n", b"\x82\1"]


def in_pickle(draw, data, pickles=1):
    *codes, rest = split_opcodes(data, pickles)
    for _ in range(draw(st.integers(1, 3))):
        at, other = (_position(draw, len(codes)) for _ in range(2))
        match draw(st.sampled_from(["alike", "alike", "literal", "operation", "any", "drop"])):
            case "alike":
                alike = [code for code in codes if code[:1] == codes[at][:1]]
                codes[at] = alike[other % len(alike)]
            case "literal":
                codes[at] = draw(st.sampled_from(_LITERALS))
            case "operation":
                codes.insert(at, draw(st.sampled_from(_OPERATIONS)))
            case "any":
                # In place of whatever value is on top of the stack, so that the pickle stays whole.
                codes.insert(at, pickle.POP + draw(st.sampled_from(_LITERALS + _OPERATIONS)))
            case "drop":
                del codes[at]
    return b"".join([*codes, rest])


def in_numbers(draw, data):
    """Changes one small integer of a pickle, which often leaves it valid."""
    codes = split_opcodes(data, 1)
    places = [at for at, code in enumerate(codes) if code.startswith(pickle.BININT1)]
    codes[places[_position(draw, len(places))]] = pickle.BININT1 + bytes([draw(st.integers(0, 7))])
    return b"".join(codes)


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()
