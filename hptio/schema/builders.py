"""The second half of a load: reads the tensors, and makes the records that hold them.

A record's constructor may change its values, say by transposing a weight in `__post_init__`. The
saved values have been changed once already, so `construct` undoes or refuses a second change.
"""

import copy
import enum
import inspect
import pathlib
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sized
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import read_all
from hptio.checkpoint.threads import limit_load_threads
from hptio.checkpoint.transfer import read_into_tensors
from hptio.errors import SchemaError, warn
from hptio.folders.options import LoadOptions
from hptio.gpu.ring import has_staging_ring
from hptio.runtime import _core
from hptio.runtime.memory import gc_paused
from hptio.schema import custom, modules, records
from hptio.schema.custom import FROZEN
from hptio.schema.hints import Hint
from hptio.schema.records import children_of
from hptio.schema.values import MismatchError
from hptio.tensor.frameworks import (
    Framework,
    check_framework,
    check_representable,
    framework_of,
    framework_of_device,
    from_bytes,
)
from hptio.tensor.interop import jax_interop, torch_interop
from hptio.tensor.strided import bytes_of
from hptio.tensor.tensor import unwrap

#: Where a record's values come from. "saved": from an instance, so they have been through its
#: constructor. "raw": they have not. "unknown": the format does not say.
Provenance: TypeAlias = Literal["saved", "raw", "unknown"]

_REMEDY = "Move that work to a class method, or skip it for values that have been through it"


class MetaBuilder:
    """Makes the values of a load without reading data: each tensor becomes a `TensorMeta`.

    While a load is planned, it is told of each tensor by `request`. The plan then calls the other
    methods for its values. No code of the loaded classes runs.
    """

    def __init__(self) -> None:
        self._requested: list[tuple[StoredTensor, Framework | None]] = []
        self.tied: modules.TiedTensors = {}

    def request(self, tensor: StoredTensor, framework: Framework | None = None) -> None:
        """Note that a tensor will be needed. Raises `MismatchError` if the framework lacks it."""
        self._requested.append((tensor, framework))

    def mark(self) -> int:
        """The number of requests so far, for `rewind`."""
        return len(self._requested)

    def rewind(self, mark: int) -> None:
        """Forget the requests since `mark`."""
        del self._requested[mark:]

    def tensor(self, tensor: StoredTensor, framework: Framework | None = None) -> Any:
        """The value for a requested tensor."""
        return tensor.meta

    def lazy_tensor(self, tensor: StoredTensor) -> Any:
        """The value for a field that is declared as a `StoredTensor`, and so is not read."""
        return tensor.meta

    def keep_open(self, checkpoint: Checkpoint) -> None:
        """If tensors were left unread, let the checkpoint's files close only with the last one."""

    def typed_tensor(self, tensor: StoredTensor, hint: Hint) -> Any:
        """The value for a requested tensor whose class an annotation gives."""
        return tensor.meta

    def custom(self, tag: str, value: Any) -> Any:
        """The value for data that was stored under a tag."""
        return value

    def record(self, cls: type, values: dict[str, Any], provenance: Provenance) -> Any:
        return records.new_without_init(cls, values)

    def state(self, values: Any) -> Any:
        """The value for a field that holds a module, given that module's state."""
        return values


class TensorBuilder(MetaBuilder):
    """Makes the values of a load with real tensors, which `complete` reads all at once."""

    def __init__(self, options: LoadOptions) -> None:
        super().__init__()
        check_framework(options.framework)
        self.options, self._framework, self._device = options, options.framework, options.device
        #: For the tensors whose framework nothing else decides.
        self._device_framework = (
            None if options.device is None else framework_of_device(options.device)
        )
        self._bytes: dict[StoredTensor, memoryview] = {}
        #: By stored tensor and framework. Each is made once, which keeps tied tensors tied.
        self.made: dict[tuple[StoredTensor, Hashable], Any] = {}
        self._has_lazy = False

    def request(self, tensor: StoredTensor, framework: Framework | None = None) -> None:
        framework = framework or self._framework or tensor.framework or self._device_framework
        # Only JAX and the packed dtypes can fail.
        if framework == "jax" or (framework and tensor.dtype.kind == "packed"):
            try:
                check_representable(framework, tensor.dtype, tensor.shape)
            except TypeError as error:
                raise MismatchError(str(error)) from error
        self._requested.append((tensor, framework))

    def complete(self, build: Callable[[], Any]) -> Any:
        """Read the requested tensors, and return what `build` then makes."""
        if self._device is not None:
            self._send_to_device()
        tensors = list(dict.fromkeys([tensor for tensor, _ in self._requested]))
        with self.options.workers("Loading") as workers:
            limit_load_threads(workers, tensors)
            mmap = self.options.mmap
            self._bytes = read_all(tensors, workers, mmap=mmap, meanwhile=self._wrap_early)
        with gc_paused():
            result = build()
        # NumPy arrays stay in host memory, which is expected only beside tensors that do move.
        on_host = self._device is None or str(self._device) == "cpu"
        if not on_host and self.made and all(kind in ("numpy", "hptio") for _, kind in self.made):
            raise ValueError(f'device={self._device!r} needs framework="torch" or "jax"')
        return result

    def _send_to_device(self) -> None:
        """Read torch tensors straight to a GPU, so that they are never whole on the host."""
        tensors = dict.fromkeys(tensor for tensor, kind in self._requested if kind == "torch")
        if tensors and has_staging_ring(self._device):
            sent = {t: torch_interop.empty(t.dtype, t.shape, self._device) for t in tensors}
            read_into_tensors(sent.items(), self.options.workers("Loading"), self.options.decode)
            self.made.update({(tensor, "torch"): value for tensor, value in sent.items()})
            self._requested = [each for each in self._requested if each[1] != "torch"]

    def _wrap_early(self, buffers: dict[StoredTensor, memoryview]) -> None:
        """Make the tensors while their buffers are being filled. JAX copies, so it must wait."""
        self._bytes = buffers
        if self._device is None:
            with gc_paused():
                for tensor, framework in self._requested:
                    if framework != "jax":
                        self.tensor(tensor, framework)

    def tensor(self, tensor: StoredTensor, framework: Framework | None = None) -> Any:
        framework = framework or self._framework or tensor.framework or self._device_framework
        framework = framework or tensor.default_framework
        if (value := self.made.get((tensor, framework))) is None:
            value = from_bytes(
                self._bytes[tensor], tensor.dtype, tensor.shape, framework, self._device
            )
            self.made[tensor, framework] = value
        return value

    def lazy_tensor(self, tensor: StoredTensor) -> Any:
        self._has_lazy = True
        if self._framework:
            tensor.framework = self._framework
        return tensor

    def keep_open(self, checkpoint: Checkpoint) -> None:
        if self._has_lazy:
            checkpoint.on_close = lambda: None

    def typed_tensor(self, tensor: StoredTensor, hint: Hint) -> Any:
        value = self.tensor(tensor, hint.framework)
        if hint.framework != "torch" or hint.origin is not sys.modules["torch"].nn.Parameter:
            return value
        if (tensor, hint.origin) not in self.made:
            requires_grad = tensor.dtype.kind in ("float", "complex")
            self.made[tensor, hint.origin] = hint.origin(value, requires_grad)
        return self.made[tensor, hint.origin]

    def custom(self, tag: str, value: Any) -> Any:
        if jax_interop.is_tag(tag):
            if framework_of(type(value)) != "jax":
                return value
            try:
                return jax_interop.retag(value, tag)
            except (TypeError, ValueError) as error:
                raise SchemaError(f"JAX cannot make a {tag!r:.80} of what is stored") from error
        if tag == FROZEN:
            return value.requires_grad_(False) if framework_of(type(value)) == "torch" else value
        if tag == custom.OMEGACONF:
            return custom.make_omegaconf(value)
        if tag == custom.CODE:
            return value
        if tag in custom.BY_TAG:
            return custom.BY_TAG[tag].decode(value)
        warn(f"the type {tag!r:.80} is not registered, so it comes back as plain data")
        return value

    def record(self, cls: type, values: dict[str, Any], provenance: Provenance) -> Any:
        return construct(cls, values, provenance, self.tied)

    def state(self, values: Any) -> Any:
        return modules.PendingState(values)


def construct(
    cls: Any, stored: dict[str, Any], provenance: Provenance, tied: modules.TiedTensors
) -> Any:
    """Make an instance of a record, by its own constructor if that takes the fields.

    Raises:
        SchemaError: If the instance might differ from the one that was saved.
    """
    states = {name: each for name, each in stored.items() if isinstance(each, modules.PendingState)}
    values = dict(stored)
    for name in states:
        del values[name]
    # A record that is also a module has weights besides its fields.
    is_module, weights = modules.is_module(cls), {}
    if is_module:
        names = {field.name for field in records.fields_of(cls)}
        weights = {name: values.pop(name) for name in list(values) if name not in names}

    # An Equinox module is its fields, and JAX too rebuilds it without its constructor.
    is_saved = provenance == "saved"
    skips_init = records.is_named_tuple(cls) or (is_saved and modules.is_equinox_module(cls))
    arguments = None if skips_init else _arguments(cls, tuple(values))
    if arguments is None:
        if is_module or states:
            raise SchemaError(
                f"the constructor of {cls.__name__} needs more than its saved fields. Make one, "
                "and fill it with load_into"
            )
        return records.new_without_init(cls, values)
    if provenance == "raw" or not records.has_custom_init(cls):
        instance = _call(cls, values, arguments)
    else:
        instance = _construct_unchanged(cls, values, arguments, provenance)

    for field in records.fields_of(cls):
        is_restored = field.name not in arguments or (field.hint.is_skipped and is_saved)
        if field.name in values and is_restored:
            _set_field(instance, field.name, values[field.name])
    for name, state in states.items():
        module = getattr(instance, name, None)
        if not (modules.is_module(type(module)) or modules.has_state_dict(type(module))):
            raise SchemaError(
                f"the constructor of {cls.__name__} puts no module in the field {name!r}. Make an "
                "instance that has one, and fill it with load_into"
            )
        modules.set_state(module, state.values, tied)
    if is_module:
        entries = modules.state_of(instance).items()
        in_fields = {key: value for key, value in entries if key.partition(".")[0] in names}
        modules.set_state(instance, in_fields | weights, tied)
    return instance


def changed_by_constructor(record: Any) -> list[str]:
    """Name the fields that the constructor would change if it were given their present values."""
    cls: Any = type(record)
    if not (records.is_record(cls) and records.has_custom_init(cls)):
        return []
    values = {f.name: getattr(record, f.name) for f in records.fields_of(cls) if not f.skipped}
    if (arguments := _arguments(cls, tuple(values))) is None:
        return []
    try:
        shared = {id(t): t for t in records.walk(values) if isinstance(t, StoredTensor)}
        again = _call(cls, copy.deepcopy(values, shared), arguments)
    except Exception:  # Whatever it is, a load would meet it too.
        return list(arguments)
    return [name for name in arguments if not _is_same(getattr(again, name), values[name])]


@lru_cache(maxsize=1024)
def _arguments(cls: Any, given: tuple[str, ...]) -> Mapping[str, str] | None:
    """Map the given fields to the constructor's parameters. None if it needs more than those."""
    if records.is_pydantic(cls):
        return {name: name for name in given}
    names = {f.name: f.argument for f in records.fields_of(cls) if f.argument and f.name in given}
    try:
        inspect.signature(cls).bind(**dict.fromkeys(names.values()))
    except TypeError:
        return None
    return names


def _call(cls: Any, values: Mapping[str, Any], arguments: Mapping[str, str]) -> Any:
    given = {argument: values[name] for name, argument in arguments.items()}
    if not records.is_pydantic(cls):
        return cls(**given)
    root = given["root"] if cls.__pydantic_root_model__ else given
    return cls.model_validate(root, by_alias=False, by_name=True)


def _construct_unchanged(
    cls: Any, values: dict[str, Any], arguments: Mapping[str, str], provenance: Provenance
) -> Any:
    """Call a constructor that may change values, and put the saved ones back afterwards."""
    instance, changed = _call_and_compare(cls, values, arguments)
    if changed and provenance == "unknown":
        raise SchemaError(
            f"the constructor of {cls.__name__} changes {_quoted(changed)}, and the file does not "
            "say whether that has been done. Save as .hpt, or read raw weights with "
            "from_safetensors"
        )
    # The constructor makes these itself, perhaps at random, and the saved ones will replace them.
    regenerated = [
        name
        for name, value in values.items()
        if name not in arguments
        and _holds_tensors(made := getattr(instance, name, None))
        and not _is_same(made, value)
    ]
    if changed + regenerated and (derived := list(_derived_attributes(instance, values))):
        raise SchemaError(
            f"the constructor of {cls.__name__} replaces {_quoted(changed + regenerated)}, so "
            f"{_quoted(derived)} might not agree with the saved values. Make those saved fields or "
            "properties"
        )
    for name in changed:
        _set_field(instance, name, values[name])
    return instance


def _call_and_compare(
    cls: Any, values: Mapping[str, Any], arguments: Mapping[str, str]
) -> tuple[Any, list[str]]:
    """Call the constructor, and find the values that it replaced. A change in place is refused."""
    watched = [each.name for each in records.fields_of(cls) if not each.skipped]
    before = {
        name: _fingerprint(values[name], by_value=False) for name in watched if name in arguments
    }
    instance = _call(cls, values, arguments)
    if mutated := [
        name for name in before if _fingerprint(values[name], by_value=False) != before[name]
    ]:
        raise SchemaError(
            f"the constructor of {cls.__name__} changes {_quoted(mutated)} in place, so a loaded "
            f"value would be changed twice. {_REMEDY}"
        )
    # None asks the constructor for a value, as in a file from before the class computed one.
    return instance, [
        name
        for name in before
        if values[name] is not None and not _is_same(getattr(instance, name), values[name])
    ]


def _derived_attributes(instance: Any, values: Mapping[str, Any]) -> Iterator[str]:
    """The attributes that the constructor has set, and that no saved value replaces."""
    cls: Any = type(instance)
    fields = {each.name: each for each in records.fields_of(cls)}
    own = vars(sys.modules["torch"].nn.Module()) if modules.is_torch_module(cls) else {}
    state = modules.state_of(instance) if modules.is_module(cls) else {}
    private = getattr(instance, "__pydantic_private__", None) or {}
    for name in dict.fromkeys([*fields, *getattr(instance, "__dict__", ()), *private]):
        if name in values or name in own or name in state or name.startswith("_pytree__"):
            continue
        value = getattr(instance, name, None)
        if value is None or callable(value) or (name in fields and value is fields[name].default):
            continue
        if not (isinstance(value, list | dict | set) and not value):
            yield name


def _set_field(instance: Any, name: str, value: Any) -> None:
    # A module keeps its parameters and layers in tables of its own.
    (setattr if modules.is_module(type(instance)) else object.__setattr__)(instance, name, value)


def _fingerprint(value: Any, *, by_value: bool) -> Any:
    """Summarise a value, so that comparing two summaries shows a change.

    Without `by_value`, a tensor on a device is not read: its identity and version stand for it.
    """
    if framework := framework_of(type(value)):
        is_on_host = framework == "numpy" or getattr(value, "is_cpu", framework == "hptio")
        if getattr(value, "is_meta", False) or not (is_on_host or by_value):
            return id(value), getattr(value, "_version", 0)
        if framework == "jax":
            value = jax_interop.untag(value)[0]
        storage, dtype, shape = unwrap(value.cpu() if framework == "torch" else value)
        return dtype, shape, _core.crc32c(bytes_of(np.ascontiguousarray(storage)))
    if registered := custom.BY_CLASS.get(type(value)):
        return _fingerprint(registered.encode(value), by_value=True)
    if (children := children_of(value)) is not None:
        return {key: _fingerprint(child, by_value=by_value) for key, child in children.items()}
    # Other formats than .hpt hold these as plain values, which a constructor may convert back.
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, pathlib.PurePath):
        return str(value)
    if isinstance(value, float | np.floating) and value != value:
        return "nan"
    return copy.copy(value) if isinstance(value, Sized) and not isinstance(value, str) else value


def _is_same(first: Any, second: Any) -> bool:
    return first is second or bool(
        _fingerprint(first, by_value=True) == _fingerprint(second, by_value=True)
    )


def _holds_tensors(value: Any) -> bool:
    return any(framework_of(type(part)) for part in records.walk(value))


def _quoted(names: list[str]) -> str:
    return ", ".join(map(repr, names))
