from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a format's reader is asked for."""

    verify: bool = True
    #: Whether quantised blocks read as float32.
    dequantize: bool = False
