"""A folder's model that is converted, where it lies, to another format. The source stays."""

from hptio.errors import FormatError, warn
from hptio.folders.destination import Destination
from hptio.folders.plan import Present
from hptio.formats.registry import HPT, SAFETENSORS


def keep_beside_source(place: Destination, is_changed: bool, is_in_place: bool) -> None:
    """Refuse to leave a source that loaders would take for the result. Its other forms stay too."""
    if not (place.kept_heads and place.folder):
        return
    where = place.folder.name
    # Other loaders know no .hpt, and in place they get the new config.
    hides = place.format is SAFETENSORS or (place.format is HPT and not is_in_place)
    for source in place.kept_heads:
        if is_changed and (source.is_preferred or not hides):
            raise FormatError(
                f"the source {source.name!r} would stay in {where}, and loaders would take it for "
                "the changed weights; write to another folder, or replace it by giving the folder "
                "and its own format"
            )
        if source.is_preferred:
            warn(
                f"the source {source.name!r} stays in {where}, and a load of the folder reads both "
                "until one is removed. To keep only a smaller form, use hptio pack"
            )
    if not is_changed:
        files = Present(place.folder).models[place.model]
        place.kept |= {file.name for file in files if file.suffix not in place.format.suffixes}
