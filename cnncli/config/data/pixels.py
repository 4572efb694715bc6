"""The `data` keys that say how a file becomes pixels."""

from typing import Literal

from cnncli.layers.options import Options, Size


class PixelOptions(Options):
    size: Size | None = None
    """The side in pixels, or [height, width]. By default a backbone's own size, else 64."""
    color: Literal["rgb", "gray"] = "rgb"
    """Three channels or one."""
    resize: Literal["squash", "pad", "crop"] = "squash"
    """squash and pad keep the whole picture; crop keeps its middle."""
    background: Literal["white", "gray", "black"] = "white"
    """What shows through transparency and fills padding."""
