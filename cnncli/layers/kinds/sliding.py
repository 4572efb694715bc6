"""The arithmetic of a sliding window, which convolutions and pools share."""

from typing import Annotated, Literal

from pydantic import Field

from cnncli.layers.base import Layer, Shape, Window
from cnncli.layers.options import ConfigError, Size, expecting, pair

Margin = Annotated[int, Field(ge=0, le=1024)]
Padding = Annotated[
    Literal["valid", "same"] | Margin | tuple[Margin, Margin], expecting("valid, same or a number of pixels")
]


def padded_window(extent: int, stride: int, padding: Padding, axis: int) -> Window:
    """A window of `extent` and `stride`, with what `padding` adds along `axis`."""
    if padding == "same":
        return Window(extent, stride, (extent - 1) // 2, extent // 2)
    margin = 0 if padding == "valid" else pair(padding)[axis]
    return Window(extent, stride, margin, margin)


def window_caption(name: str, size: Size, stride: Size) -> list[str]:
    """Such as "conv 3×3" and "stride 2", for a layer called `name` with a window of `size` and this `stride`."""
    strides = "×".join(map(str, dict.fromkeys(pair(stride))))
    return ["{} {}×{}".format(name, *pair(size)), *([] if strides == "1" else [f"stride {strides}"])]


def sides_after(layer: Layer, in_shape: Shape) -> tuple[int, int]:
    """The height and width that are left once the layer's window has slid over maps of `in_shape`."""
    down, across = layer.window(0), layer.window(1)
    height, width = down.positions(in_shape[1]), across.positions(in_shape[2])
    if min(height, width) < 1:
        raise ConfigError(
            f"the image shrinks to nothing: a {down.extent}x{across.extent} window does not fit the "
            f"{in_shape[1]}x{in_shape[2]} that is left. Raise data.size, use `padding: same`, or remove a pool."
        )
    return height, width
