"""The settings by which an image becomes pixels. A model's card stores them."""

from dataclasses import dataclass, replace

BACKGROUNDS = {"white": 255, "gray": 128, "black": 0}


@dataclass(frozen=True)
class Preprocessing:
    """A card that lacks a field is read with its default, so the defaults must never change."""

    height: int
    width: int
    color: str = "rgb"
    resize: str = "squash"
    background: str = "white"
    resample: str = "bilinear"
    # The values that become black and white. None: each image's own type says, such as 0 and 65,535.
    levels: tuple[float, float] | None = None
    # The full scale of the type in which `levels` are given, to which images of other bit depths are converted.
    # None: the levels are measurements, which apply to deep images' values as they stand, and not to 8-bit images.
    full_scale: float | None = None
    bands: tuple[int, ...] | None = None  # counted from 1
    alpha: str = "blend"  # or "ignore"
    # Without `levels`, a deep image's white is the first of these that holds it. None: its type's largest value.
    whites: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("levels", "bands", "whites"):  # JSON gives lists
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(value))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3 if self.color == "rgb" else 1

    @property
    def levels_apply_to_8_bits(self) -> bool:
        return self.levels is not None and self.full_scale is not None

    def squashed(self, side: int) -> "Preprocessing":
        """The same reading of values, into an RGB square that the picture fills."""
        return replace(self, height=side, width=side, color="rgb", resize="squash", resample="bilinear")

    def thumbnail(self, side: int) -> "Preprocessing":
        """The same reading of values, into an RGB square in which the picture keeps its shape."""
        return replace(self.squashed(side), resize="pad")

    def scaled_size(self, width: float, height: float) -> tuple[int, int]:
        """The width and height that a whole picture is scaled to, before any padding or cropping."""
        if self.resize == "squash":
            return self.width, self.height
        scale = (min if self.resize == "pad" else max)(self.width / width, self.height / height)
        return max(1, round(width * scale)), max(1, round(height * scale))
