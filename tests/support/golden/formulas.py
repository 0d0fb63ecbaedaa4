"""Values as closed formulas of their position. The golden files hold them, so they never change."""

import math

import numpy as np

from tests.support.plain import Tensor
from tests.support.plain.container import BITS


def scrambled(count, salt):
    """SplitMix64's mixing function, of each position."""
    x = (np.arange(count, dtype=np.uint64) + (salt << 32) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def below(limit, count, salt):
    return (scrambled(count, salt) % limit).astype(np.int64)


def geometric(count, salt):
    """0 for half of the positions, 1 for a quarter, and so on."""
    x = scrambled(count, salt)
    return np.bitwise_count((x - 1) & ~x).astype(np.int64)


def ramp(dtype, shape, start=0):
    """Bytes that count up, so that a reversal shows, and repeat, so that they compress."""
    count = math.prod(shape) * BITS[dtype] // 8
    data = (np.arange(count) % 48 * 5 + start) % (2 if dtype == "bool" else 256)
    return Tensor(dtype, shape, data.astype(np.uint8).tobytes())


def of_bits(dtype, bits):
    return Tensor(dtype, bits.shape, bits.astype(f"<u{BITS[dtype] // 8}").tobytes())


def bits_of(tensor):
    return np.frombuffer(tensor.data, f"<u{BITS[tensor.dtype] // 8}").reshape(tensor.shape)


def of_planes(dtype, plane, count):
    """Each byte of a value comes from `plane(count, salt)`."""
    planes = [plane(count, salt) for salt in range(BITS[dtype] // 8)]
    return Tensor(dtype, (count,), np.stack(planes, 1).astype(np.uint8).tobytes())


def _among_three(rest):
    return lambda n, salt: np.where(below(4, n, salt + 20) < 3, below(3, n, salt), rest(n, salt))


def _rarely(n, salt):
    return np.where(below(120, n, salt + 30) == 0, below(256, n, salt), 9)


PLANES = {
    "noise": lambda n, salt: below(256, n, salt),
    "constant": lambda n, salt: np.full(n, 0x81 + salt),
    "two": lambda n, salt: below(2, n, salt) * 255,
    "four": lambda n, salt: below(4, n, salt) + 126,
    "eight": lambda n, salt: below(8, n, salt) * 3,
    "thirty_two": lambda n, salt: below(32, n, salt) + 64,
    "geometric": geometric,
    "rare": _rarely,
}
# Three symbols, and those of an inner plane.
SIFTED = {
    "noise": _among_three(lambda n, salt: below(250, n, salt + 10) + 3),
    "constant": _among_three(lambda n, salt: 77),
    "few": _among_three(lambda n, salt: below(11, n, salt + 10) + 3),
}


def with_noisy_ends(plane):
    """A plane of four bits and a zero, between a sign and two low bits."""
    return lambda n, salt: plane(n, salt) << 3 | below(256, n, salt + 40) & 0x83


def matrix(dtype, rows, columns):
    """Bell-shaped values, with a scale for each row and column. All are exact in float32."""
    bell = sum(below(256, rows * columns, salt) for salt in range(4)) * 2 - 1021
    row, column = below(28, rows, 4)[:, None], below(4, columns, 5)
    integers = bell.reshape(rows, columns) * (4 + row % 4) * (4 + column) << row // 4
    values = np.ldexp(integers, -16)
    if dtype == "bfloat16":
        return of_bits(dtype, values.astype(np.float32).view(np.uint32) >> 16)
    return Tensor(dtype, values.shape, values.astype(dtype).tobytes())


def with_every_top(tensor):
    """With the last values replaced by any pattern of the top 16 bits, NaNs included."""
    bits = bits_of(tensor).ravel().copy()
    bits[-64:] = scrambled(64, 6) >> 48 << (BITS[tensor.dtype] - 16)
    return of_bits(tensor.dtype, bits.reshape(tensor.shape))


def nudged(tensor, reach, salt=7):
    """With up to `reach` added to or taken from the top 16 bits of each value, or a lone byte."""
    bits, width = bits_of(tensor), BITS[tensor.dtype]
    steps = (below(2 * reach + 1, bits.size, salt) - reach).reshape(bits.shape) << max(
        0, width - 16
    )
    # A borrow from the lowest byte runs through all the others.
    steps[..., ::97] -= 1
    return of_bits(tensor.dtype, bits + steps.astype(bits.dtype))


def stacked(*tensors):
    first, rows = tensors[0], sum(tensor.shape[0] for tensor in tensors)
    return Tensor(first.dtype, (rows, *first.shape[1:]), b"".join(each.data for each in tensors))
