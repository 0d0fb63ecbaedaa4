from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Self

from hptio.api.saving import save
from hptio.checkpoint.computed import cast_floats, matching
from hptio.checkpoint.derived import SelectedTensor
from hptio.errors import Allow, SchemaError, listing
from hptio.folders.options import LoadOptions
from hptio.safetensors.export import flat_tensors
from hptio.safetensors.fusing import remember_source
from hptio.safetensors.matching import Findings, Matcher
from hptio.safetensors.names import Names, nearest, prefix_fix
from hptio.schema.bases import as_base
from hptio.schema.decode import Decoder
from hptio.schema.delivery import Loading
from hptio.schema.matching import hint_for
from hptio.schema.records import Record
from hptio.schema.sources import open_source, read_config
from hptio.storage.folder import StorageOptions
from hptio.storage.publish.file import Dest
from hptio.tensor.frameworks import Framework


def _missing_lines(findings: Findings, names: Names, path: str) -> list[str]:
    # Finding nothing at all is a wrong path, even if every field is optional.
    missing = list(
        dict.fromkeys(findings.missing or (findings.excused if findings.in_vain else ()))
    )
    if not missing:
        return []
    real, used = names.tensor_names(), set(findings.used)
    alike = nearest(missing, sorted(real, key=used.__contains__))
    lines = [
        f"{name!r} is missing" + (f"; the nearest is {alike[name]!r}" if name in alike else "")
        for name in missing
    ]
    if fix := prefix_fix(missing if findings.missing else missing[:1], real):
        old, new = fix
        if (
            all(name.startswith(new) for name in used)
            and (new or not used)
            and old == (f"{path}." if path else "")
        ):
            lines.insert(0, f"hint: path={new.removesuffix('.')!r} would find them")
        else:
            lines.insert(0, f"hint: the missing names exist with {new!r} in place of {old!r}")
    return lines


def _unused_lines(findings: Findings, names: Names, path: str, ignore: Iterable[str]) -> list[str]:
    used, is_ignored = set(findings.used), matching(ignore)
    under_path = (name for name in names.tensor_names() if not path or name.startswith(f"{path}."))
    return [
        f"{name!r} is unused" for name in under_path if name not in used and not is_ignored(name)
    ]


class FromSafeTensors(Record):
    """Lets a dataclass be filled from flat tensor names, as `Map` directs, and written back.

    Example:
        >>> @dataclass
        ... class Net(hptio.FromSafeTensors):
        ...     layers: list[np.ndarray]
        >>> Net([np.ones(1), np.zeros(1)]).to_safetensors("net.safetensors", "model")
        >>> Net.from_safetensors("net.safetensors", "model")
        Net(layers=[array([1.]), array([0.])])
    """

    __slots__ = ()

    @classmethod
    def from_safetensors(
        cls,
        src: Any,
        path: str = "",
        *,
        strict: bool = False,
        ignore: Iterable[str] = (),
        config: Mapping[str, Any] | None = None,
        framework: Framework | None = None,
        device: Any = None,
        dtype: Any = None,
        allow: Allow = (),
        base: Any = None,
        mmap: bool = False,
        direct: bool | None = None,
        verify: bool = True,
        threads: int | None = None,
        progress: bool = False,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Read the tensors under a prefix, and no others. Other options are as for `hptio.load`.

        Args:
            src: What `hptio.open` takes or gives, a `safe_open` handle, or a dict of arrays.
            path: The prefix.
            strict: Whether to refuse unused tensors under it.
            ignore: Globs for those that may stay unused.
            config: Stands in for `config.json`.

        Raises:
            SchemaError: If the tensors do not fit the class. The message lists every mismatch.
        """
        options = LoadOptions(
            framework=framework,
            device=device,
            base=as_base(base),
            allow=allow,
            mmap=mmap,
            direct=direct,
            verify=verify,
            threads=threads,
            progress=progress,
            storage_options=storage_options,
        )
        hint, loading, path = hint_for(cls), Loading(options), path.removesuffix(".")
        with open_source(src, options) as checkpoint:
            checkpoint.refuse_omitted(allow)
            names = Names(cast_floats(checkpoint.root, dtype, allow))
            matcher = Matcher(
                names, cache(lambda: read_config(checkpoint) if config is None else config)
            )
            decoder = Decoder(loading)
            build = decoder.plan(matcher.match(hint, path), hint)
            findings = matcher.findings
            problems = findings.problems + decoder.problems + _missing_lines(findings, names, path)
            if strict:
                problems += _unused_lines(findings, names, path, ignore)
            if problems:
                raise SchemaError(
                    listing(f"{checkpoint.name} does not fit {cls.__name__}", problems)
                )
            instance: Self = loading.complete(build)
        for (tensor, _), value in loading.made.items():
            if isinstance(tensor, SelectedTensor):
                remember_source(value, tensor.base.shape)
        return instance

    def to_safetensors(
        self,
        dest: Dest,
        path: str = "",
        *,
        max_shard_size: int | str | None = None,
        metadata: Mapping[str, str] | None = None,
        durable: bool = True,
        threads: int | None = None,
        progress: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write the tensors under the names, and in the shapes, that `from_safetensors` reads."""
        tensors, from_torch = flat_tensors(self, path.removesuffix("."))
        metadata = {"format": "pt", **(metadata or {})} if from_torch else metadata
        save(
            tensors,
            dest,
            format="safetensors",
            max_shard_size=max_shard_size,
            metadata=metadata,
            allow="drop",  # Plain fields have no tensor to go to.
            durable=durable,
            threads=threads,
            progress=progress,
            storage_options=storage_options,
        )
