"""Contact sheets: titled rows of captioned images."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cnncli.runtime.errors import UnreadableImage
from cnncli.runtime.pixels import Preprocessing, Source, load
from cnncli.support.text import printable

_GAP, _TITLE, _CAPTION = 8, 28, 16


@dataclass(frozen=True)
class Strip:
    title: str
    images: Sequence[np.ndarray]  # uint8, (height, width, channels)
    captions: Sequence[str] = ()
    side: int = 120  # the longer side of each tile


def contact_sheet(strips: Sequence[Strip], columns: int = 8, width: int = 1032) -> Image.Image:
    parts = [_draw(strip, columns, width) for strip in strips if len(strip.images)]
    return Image.fromarray(np.vstack([*map(np.asarray, parts)]))


def encoded(image: Image.Image, kind: str = "png") -> bytes:
    file = io.BytesIO()
    image.save(file, kind, quality=88, compress_level=3)
    return file.getvalue()


def thumbnail(source: Source, side: int, preprocessing: Preprocessing) -> np.ndarray:
    """The whole picture in a square, as a viewer shows it. A file that cannot be read shows as a cross."""
    try:
        return load(source, preprocessing.thumbnail(side)).pixels
    except UnreadableImage:
        cross = np.eye(side, dtype=bool) | np.eye(side, dtype=bool)[::-1]
        return np.where(cross, 120, 235).astype(np.uint8)[..., None].repeat(3, 2)


def coloured(values: np.ndarray, palette: str) -> np.ndarray:
    """Values in 0..1 as RGB pixels."""
    return matplotlib.colormaps[palette](values, bytes=True)[..., :3]


def bars(shares: dict[str, float], width: int = 500) -> np.ndarray:
    image = Image.new("RGB", (width, 26 * len(shares)), "white")
    draw = ImageDraw.Draw(image)
    for row, (name, share) in enumerate(shares.items()):
        draw.text((0, 26 * row + 3), _fitted(name, 150, 14), "black", _font(14))
        end = 160 + share * (width - 220)
        draw.rectangle((160, 26 * row + 3, end, 26 * row + 21), "#1f77b4")
        draw.text((end + 6, 26 * row + 3), f"{share:.1%}", "black", _font(14))
    return np.asarray(image)


def _draw(strip: Strip, most_columns: int, width: int) -> Image.Image:
    height_share, width_share = np.array(strip.images[0].shape[:2]) / max(strip.images[0].shape[:2])
    size = max(1, round(strip.side * width_share)), max(1, round(strip.side * height_share))
    caption_lines = max((caption.count("\n") + 1 for caption in strip.captions), default=0)
    step_x, step_y = max(size[0], 64) + _GAP, size[1] + _GAP + _CAPTION * caption_lines
    columns = max(1, min(most_columns, (width - _GAP) // step_x))
    top = _TITLE + _GAP if strip.title else _GAP
    canvas = Image.new("RGB", (width, top + step_y * -(-len(strip.images) // columns)), "white")
    draw = ImageDraw.Draw(canvas)
    draw.text((_GAP, _GAP + 2), _fitted(strip.title, width - 2 * _GAP, 16), "black", _font(16))
    for number, pixels in enumerate(strip.images):
        x, y = _GAP + number % columns * step_x, top + number // columns * step_y
        tile = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        # Enlarged pixels stay square, so that one sees what the network gets.
        canvas.paste(tile.resize(size, Image.Resampling.NEAREST if size[0] > tile.width else None), (x, y))
        for line, text in enumerate(strip.captions[number].split("\n") if strip.captions else ()):
            draw.text((x, y + size[1] + 2 + line * _CAPTION), _fitted(text, step_x - _GAP, 12), "#333", _font(12))
    return canvas


def _fitted(text: str, width: int, size: int) -> str:
    text = printable(text)[:200]
    while len(text) > 2 and _font(size).getlength(text) > width:
        text = text[:-2] + "…"
    return text


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font lacks most accents.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
