"""`FromSafeTensors`: dataclasses that are filled from flat tensor names, and written back."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np

from hptio.api.saving import prepare_save
from hptio.checkpoint import Checkpoint
from hptio.checkpoint.computed import cast_floats
from hptio.checkpoint.tree import Node, tensors_of
from hptio.errors import Allow, SchemaError, format_list
from hptio.folders.config import CONFIG, ConfigEdits
from hptio.folders.destination import Destination
from hptio.folders.options import LoadOptions, SaveOptions
from hptio.folders.save_queue import wait_for_background
from hptio.folders.writing import write
from hptio.formats.outline import outline_metadata, was_saved_from_class, with_outline_values
from hptio.mapping.backward import Backward
from hptio.mapping.classes import ClassMatcher
from hptio.mapping.config import ConfigValue, LazyConfig, update_config
from hptio.mapping.instances import MappedInstance, SourceShapes, recall_shapes, remember_shapes
from hptio.mapping.names import NameIndex
from hptio.mapping.steps import Forward
from hptio.schema.builders import TensorBuilder
from hptio.schema.decode import Decoder
from hptio.schema.encode import as_tree
from hptio.schema.matching import hint_for
from hptio.schema.records import MixinBase
from hptio.schema.sources import as_base, open_source, read_config
from hptio.storage.folder import Src, StorageOptions
from hptio.storage.publish.file import Dest
from hptio.tensor.frameworks import Framework


class FromSafeTensors(MixinBase):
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
        hint, builder, path = hint_for(cls), TensorBuilder(options), path.removesuffix(".")
        with open_source(src, options) as checkpoint:
            checkpoint.refuse_omitted(allow)
            names = NameIndex(
                with_outline_values(checkpoint, cast_floats(checkpoint.root, dtype, allow))
            )
            forward = Forward(
                names, LazyConfig(lambda: read_config(checkpoint) if config is None else config)
            )
            matcher = ClassMatcher(forward)
            decoder = Decoder(
                builder, unnamed="saved" if was_saved_from_class(checkpoint) else "raw"
            )
            build = decoder.plan(matcher.match(hint, path), hint)
            problems = matcher.findings.problems + decoder.problems + matcher.missing(path)
            problems += matcher.typos(ignore)
            if strict:
                problems += matcher.unused(path, ignore)
            if problems:
                raise SchemaError(
                    format_list(f"{checkpoint.name} does not fit {cls.__name__}", problems)
                )
            instance: Self = builder.complete(build)
            if checkpoint is not src:
                builder.keep_open(checkpoint)
        # `to_safetensors` will need the source's shapes to undo the maps.
        if changed := set(forward.made.values()):
            shapes = SourceShapes.of(names, matcher.findings.used, forward.config.sizes)
            with suppress(TypeError):  # An instance with slots takes no weak reference.
                remember_shapes(instance, shapes)
            for (tensor, _), value in builder.made.items():
                if tensor in changed:
                    remember_shapes(value, shapes)
        return instance

    def to_safetensors(
        self,
        dest: Dest,
        path: str = "",
        *,
        like: Src | None = None,
        dtype: Any = None,
        config: Mapping[str, Any] | None = None,
        ignore: Iterable[str] = (),
        allow: Allow = (),
        max_shard_size: int | str | None = None,
        metadata: Mapping[str, str] | None = None,
        durable: bool = True,
        threads: int | None = None,
        progress: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write the tensors under the names, and in the shapes, that `from_safetensors` reads.

        In a folder, the fields that came from the config are written back to it. Other options are
        as for `hptio.save`.

        Args:
            dest: A file or a folder, by path or URL, or a binary file.
            path: The prefix.
            like: The pretrained model, as for `hptio.export`.
            dtype: Casts the floating tensors.
            config: More keys to write to the config, such as sizes that no field holds.
            ignore: Globs for the tensors to copy from `like`.

        Raises:
            SchemaError: Before anything is written, for all that cannot be undone or leaves a gap.
        """
        wait_for_background(dest)
        options: dict[str, Any] = {
            "format": "safetensors",
            "max_shard_size": max_shard_size,
            "metadata": metadata,
            "allow": allow,
            "durable": durable,
            "threads": threads,
            "progress": progress,
            "storage_options": storage_options,
        }
        if like is not None:
            from hptio.commands.export import export

            options |= {"dtype": dtype, "config": config, "ignore": ignore, "path": path}
            export(self, dest, like=like, force=True, **options)
        elif ignore:
            raise ValueError("ignore names the tensors to copy from like, which is not given")
        else:
            _write_without_original(
                self, dest, path.removesuffix("."), dtype, config or {}, SaveOptions(**options)
            )


def _write_without_original(
    value: Any, dest: Dest, path: str, dtype: Any, keys: Mapping[str, Any], options: SaveOptions
) -> None:
    """Write an instance without `like`. Sizes come from its load, and from the config at `dest`."""
    instance, destination = MappedInstance(value, path), Destination(dest, options)
    shapes = recall_shapes([value, *(tensor for _, tensor in instance.tensors.values())])
    settings = instance.settings | {key: ConfigValue(each) for key, each in keys.items()}
    # `ConfigEdits` finds a config beside a checkpoint, so an empty one stands for the new file.
    configs, beside = ConfigEdits(), Checkpoint({}, format="safetensors", name=destination.name)
    beside.folder = destination.home if destination.stream is None else None
    sizes = shapes.sizes | {key: each.value for key, each in settings.items()}
    known = LazyConfig(lambda: configs.edit("", beside) | sizes)
    original = Forward(NameIndex(shapes.tensors), LazyConfig(lambda: shapes.sizes))
    root = _undo_maps(instance, Backward(known, original))
    if instance.problems:
        heading = f"cannot write this {type(value).__name__} as flat tensors"
        raise SchemaError(format_list(heading, instance.problems))
    settings = {key: ConfigValue(size) for key, size in known.sizes.items()} | settings
    text = _config_text(configs, beside, destination, settings, dtype)
    if values := {k: v for k, v in (instance.values | instance.empty).items() if k not in root}:
        outline = outline_metadata(as_tree(values))
        options = replace(options, metadata={**(options.metadata or {}), **outline})

    saving = prepare_save(cast_floats(root, dtype, options.allow), dest, options)
    if text is None:
        return saving.write()
    # The weights and their config are replaced together.
    change = saving.destination.transaction()
    assert change
    with change, options.workers("Saving") as workers:
        write(saving.content, saving.destination, workers, change)
        with change.new_file(CONFIG) as sink:
            sink.write(text)


def _undo_maps(instance: MappedInstance, backward: Backward) -> dict[str, Node]:
    """The instance's tensors under their stored names. Adds what fails to `instance.problems`."""
    tensors = as_tree({field: value for field, (_, value) in instance.tensors.items()})
    for field, (step, _) in instance.tensors.items():
        backward.add(step, tensors_of(tensors[field])[0], repr(field))
    scalars = {name: v for name, v in instance.values.items() if isinstance(v, np.generic)}
    root = scalars | backward.finish()
    instance.problems += backward.problems
    return root


def _config_text(
    configs: ConfigEdits,
    beside: Checkpoint,
    destination: Destination,
    settings: Mapping[str, ConfigValue],
    dtype: Any,
) -> bytes | None:
    """The new config.json of a folder, if it needs one."""
    if not settings and (dtype is None or destination.folder is None):
        return None
    config = configs.edit("", beside)
    is_new, changes = not config, update_config(config, settings)
    if destination.folder is None:
        # The config beside a single file may be another model's, yet a load would read it.
        if changes and not is_new:
            lines = [
                f"{key!r} is {old!r:.80}, not {new!r:.80}" for key, (old, new) in changes.items()
            ]
            problem = format_list(
                f"the {CONFIG} beside {destination.name} disagrees with it", lines
            )
            raise SchemaError(f"{problem}\nWrite to a folder, where the config is updated too")
        return None
    configs.follow("", beside, dtype, False)
    if is_new and changes:
        return json.dumps(config, indent=2).encode() + b"\n"
    return configs.changed().get(CONFIG)
