from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a format's reader is asked for."""

    verify: bool = True
    #: Whether quantised blocks read as float32.
    dequantize: bool = False
    #: Whether a file that is cut short gives the tensors that are whole, with a warning.
    rescue: bool = False
