"""What a decoded object is made of: real tensors, or only their descriptions."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.filling import fill
from hptio.checkpoint.reading import read_all
from hptio.checkpoint.threads import fit_to_load
from hptio.errors import SchemaError, warn
from hptio.folders.options import LoadOptions
from hptio.gpu.ring import is_linked
from hptio.runtime.collector import collector_paused
from hptio.schema import custom, equinox, modules, omega, records
from hptio.schema.choices import FROZEN
from hptio.schema.construction import Origin, construct
from hptio.schema.hints import Hint
from hptio.schema.values import MismatchError
from hptio.tensor.frameworks import (
    Framework,
    check_framework,
    check_holds,
    framework_for,
    framework_of,
    from_bytes,
)
from hptio.tensor.interop import jax_interop, torch_interop


class MetaBuilder:
    """Gives a `TensorMeta` for each tensor, and runs none of the classes' code on them."""

    def __init__(self) -> None:
        self._requested: list[tuple[StoredTensor, Framework | None]] = []
        self.holders: modules.Holders = {}

    def request(self, tensor: StoredTensor, framework: Framework | None = None) -> None:
        """Raises `MismatchError` if the tensor cannot be delivered."""
        self._requested.append((tensor, framework))

    def mark(self) -> int:
        return len(self._requested)

    def rewind(self, mark: int) -> None:
        del self._requested[mark:]

    def tensor(self, tensor: StoredTensor, framework: Framework | None = None) -> Any:
        return tensor.meta

    def lazy_tensor(self, tensor: StoredTensor) -> Any:
        return tensor.meta

    def keep_open(self, checkpoint: Checkpoint) -> None:
        """If tensors were left unread, let the checkpoint's files close only with the last one."""

    def typed_tensor(self, tensor: StoredTensor, hint: Hint) -> Any:
        return tensor.meta

    def custom(self, tag: str, value: Any) -> Any:
        return value

    def record(self, cls: type, values: dict[str, Any], origin: Origin) -> Any:
        return records.assemble(cls, values)

    def state(self, values: Any) -> Any:
        return values


class TensorBuilder(MetaBuilder):
    """Gives the tensors themselves, once `complete` has fetched those that were requested."""

    def __init__(self, options: LoadOptions) -> None:
        super().__init__()
        check_framework(options.framework)
        self.options, self._framework, self._device = options, options.framework, options.device
        #: The kind for a tensor that nothing else decides.
        self._implied = None if options.device is None else framework_for(options.device)
        self._bytes: dict[StoredTensor, memoryview] = {}
        #: Each tensor as each kind, so that ties hold.
        self.made: dict[tuple[StoredTensor, Hashable], Any] = {}
        self._has_lazy = False

    def request(self, tensor: StoredTensor, framework: Framework | None = None) -> None:
        framework = framework or self._framework or tensor.framework or self._implied
        # Only JAX and the packed dtypes can fail.
        if framework == "jax" or (framework and tensor.dtype.kind == "packed"):
            try:
                check_holds(framework, tensor.dtype, tensor.shape)
            except TypeError as error:
                raise MismatchError(str(error)) from error
        self._requested.append((tensor, framework))

    def complete(self, build: Callable[[], Any]) -> Any:
        if self._device is not None:
            self._send_to_device()
        tensors = list(dict.fromkeys([tensor for tensor, _ in self._requested]))
        with self.options.workers("Loading") as workers:
            fit_to_load(workers, tensors)
            mmap = self.options.mmap
            self._bytes = read_all(tensors, workers, mmap=mmap, meanwhile=self._wrap_early)
        with collector_paused():
            result = build()
        # NumPy arrays stay in host memory, which is expected only beside tensors that do move.
        on_host = self._device is None or str(self._device) == "cpu"
        if not on_host and self.made and all(kind in ("numpy", "hptio") for _, kind in self.made):
            raise ValueError(f'device={self._device!r} needs framework="torch" or "jax"')
        return result

    def _send_to_device(self) -> None:
        """Where there is a link to the device, torch tensors are never whole on the host."""
        tensors = dict.fromkeys(tensor for tensor, kind in self._requested if kind == "torch")
        if tensors and is_linked(self._device):
            sent = {t: torch_interop.empty(t.dtype, t.shape, self._device) for t in tensors}
            fill(sent.items(), self.options.workers("Loading"), self.options.decode)
            self.made.update({(tensor, "torch"): value for tensor, value in sent.items()})
            self._requested = [each for each in self._requested if each[1] != "torch"]

    def _wrap_early(self, buffers: dict[StoredTensor, memoryview]) -> None:
        """Tensors that only wrap their buffer need not wait for it to be filled."""
        self._bytes = buffers
        if self._device is None:
            with collector_paused():
                for tensor, framework in self._requested:
                    if framework != "jax":
                        self.tensor(tensor, framework)

    def tensor(self, tensor: StoredTensor, framework: Framework | None = None) -> Any:
        framework = framework or self._framework or tensor.framework or self._implied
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
            self.made[tensor, hint.origin] = hint.origin(
                value, tensor.dtype.kind in ("float", "complex")
            )
        return self.made[tensor, hint.origin]

    def custom(self, tag: str, value: Any) -> Any:
        if jax_interop.is_tag(tag):
            try:
                return (
                    jax_interop.retag(value, tag) if framework_of(type(value)) == "jax" else value
                )
            except (TypeError, ValueError) as error:
                raise SchemaError(f"JAX cannot make a {tag!r:.80} of what is stored") from error
        if tag == FROZEN:
            return value.requires_grad_(False) if framework_of(type(value)) == "torch" else value
        if tag == omega.TAG:
            return omega.config_of(value)
        if tag == equinox.CODE:
            return value
        if tag in custom.BY_TAG:
            return custom.BY_TAG[tag].decode(value)
        warn(f"the type {tag!r:.80} is not registered, so it comes back as plain data")
        return value

    def record(self, cls: type, values: dict[str, Any], origin: Origin) -> Any:
        return construct(cls, values, origin, self.holders)

    def state(self, values: Any) -> Any:
        return modules.State(values)
