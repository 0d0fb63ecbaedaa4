"""The external data of an ONNX model."""

from contextlib import ExitStack

from hptio.errors import FormatError
from hptio.folders.sets.inside import open_inside
from hptio.formats.common.damage import check_size
from hptio.formats.common.external import CheckpointWithExternalData
from hptio.storage.folder import Folder


def supply_external_data(checkpoint: CheckpointWithExternalData, folder: Folder | None) -> None:
    with ExitStack() as opened:
        opened.callback(checkpoint.on_close)
        for file in checkpoint.external:
            if folder is None:
                raise FormatError(
                    f"{checkpoint.name} keeps its weights in {file.location!r:.200}; open it by "
                    "its path, so that its folder is known"
                )
            file.found = source = open_inside(folder, file.location, checkpoint.name)
            opened.callback(source.close)
            check_size(source, file.size)
            checkpoint.stored_bytes += source.size
            checkpoint.lineage.files.append(source)
        checkpoint.on_close = opened.pop_all().close
