"""A folder's model that is converted, where it lies, to another format. The source stays."""

from hptio.errors import FormatError, warn
from hptio.folders.destination import Destination
from hptio.folders.plan import Present
from hptio.formats.registry import SAFETENSORS


def keep_beside_source(place: Destination, is_changed: bool) -> None:
    """Keep the source's other forms too, once it is certain that none will be stale."""
    if (source := place.kept_source) is None or place.folder is None:
        return
    where = place.folder.name
    if is_changed:
        if place.format is SAFETENSORS and not source.is_preferred:  # Every loader passes it over.
            return
        raise FormatError(
            f"the source {source.name!r} would stay in {where}, and loaders would take it for the "
            "changed weights; write to another folder, or replace it by giving its own format"
        )
    if source.is_preferred:
        warn(
            f"the source {source.name!r} stays in {where}, and a load of the folder reads both "
            "until one is removed. To keep only a smaller form, use hptio pack"
        )
    files = Present(place.folder).models[place.model]
    place.kept |= {file.name for file in files if file.suffix not in place.format.suffixes}
