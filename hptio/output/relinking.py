"""A delta that is rewritten in place for the sake of its metadata stays a delta."""

from dataclasses import replace

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import tensors_of
from hptio.compress.settings import Settings
from hptio.folders.destination import Destination
from hptio.formats.common.content import Content
from hptio.formats.registry import HPT
from hptio.storage.relative import is_same_file, relative_path


def relinked(content: Content, source: Checkpoint, dest: Destination) -> Content:
    """Over the source's base and with its settings, if the same tree replaces that delta."""
    lineage, home = source.lineage, dest.home
    if not (lineage.links and content.root is source.root and dest.format is HPT and home):
        return content
    if dest.folder is None:
        is_replaced = is_same_file(home, dest.name, lineage.files[0])
    else:
        is_replaced = (
            bool(source.folder and relative_path(home, source.folder) == ".") and not dest.kept
        )
    if not is_replaced:
        return content
    metas = {tensor: tensor.meta for tensor in tensors_of(content.root)}
    settings = {t: Settings(meta.algo, meta.level, meta.endian) for t, meta in metas.items()}
    return replace(content, base=lineage.links[0], settings=settings)
