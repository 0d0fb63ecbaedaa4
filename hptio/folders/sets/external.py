"""The external data of an ONNX model."""

from contextlib import ExitStack
from pathlib import PurePosixPath

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.folders.sets.inside import Read, path_inside
from hptio.formats.common.damage import check_size
from hptio.formats.common.external import external_files
from hptio.storage.folder import Folder
from hptio.storage.source import Source


def _original(model: Checkpoint, packed: Checkpoint) -> Source:
    """That of packed data, whose files and bases now count as the model's."""
    if packed.envelope is None:
        raise FormatError(f"{packed.name} is no packed file, so {model.name} lacks its weights")
    model.lineage.links += packed.lineage.links
    model.lineage.siblings += packed.lineage.siblings
    model.lineage.packed += packed.lineage.packed
    return packed.envelope.original


def supply_external_data(checkpoint: Checkpoint, folder: Folder | None, read: Read) -> None:
    with ExitStack() as opened:
        opened.callback(checkpoint.on_close)
        for file in external_files(checkpoint):
            if folder is None:
                raise FormatError(
                    f"{checkpoint.name} keeps its weights in {file.location!r:.200}; open it by "
                    "its path, so that its folder is known"
                )
            path = path_inside(folder, file.location, checkpoint.name, or_packed=True)
            source = folder.open(path)
            if path != str(PurePosixPath(file.location)):
                file.found = _original(checkpoint, opened.enter_context(read(source)))
            else:
                file.found, checkpoint.has_checksums = source, False
                opened.callback(source.close)
            check_size(file.found, file.size)
            checkpoint.stored_bytes += source.size
            checkpoint.lineage.files.append(source)
        checkpoint.on_close = opened.pop_all().close
