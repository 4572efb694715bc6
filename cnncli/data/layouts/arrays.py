"""Images that are stored as numbers: NumPy's .npz files, and tables with the pixels in their columns."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from math import isqrt
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from cnncli.data.layouts.tables.grids import Record
from cnncli.data.split_names import split_within, words
from cnncli.runtime.errors import UserError, listed

_SMALLEST = 64  # 8x8 pixels; fewer numbers are more likely features or 0/1 labels
_PIXEL_TITLE = re.compile(r"(pixel|pix|px|p)?_?\d+(x\d+)?", re.I)
_NUMBERS = re.compile(r"[\d., ]+")
_NO_PIXELS_TITLE = re.compile(r"encoded|rle|mask|embedding|feature", re.I)  # other long lists of numbers
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "lbl", "lbls"}
_CLASS_NAMES = ("classes", "class_names", "label_names", "target_names", "names")

Entry = tuple[bytes, Record]  # an image file's content, and what the data says about it


def read_npz(path: Path) -> Iterator[Entry]:
    """The images at `path`, each with the labels of its split: x_train and y_train, or images and labels."""
    try:
        with path.open("rb") as file:
            arrays = dict(np.load(file))
    except (ValueError, TypeError, BadZipFile, EOFError) as error:
        cause = "holds Python objects, which are not safe to load" if "pickle" in str(error) else f"is damaged: {error}"
        raise UserError(f"{path} {cause}. Save plain arrays with numpy.savez.") from None
    stacks = [name for name, array in arrays.items() if _holds_images(array) and _LABEL_WORDS.isdisjoint(words(name))]
    stacks = [name for name in stacks if "mask" not in name.lower()]
    shapes = listed((f"{name} {array.shape}" for name, array in arrays.items()), 10)
    if not stacks or len({split_within(name) for name in stacks}) < len(stacks):
        raise UserError(
            f"{path} holds {shapes}. Expected one array of images for each split, as (N, H, W) or (N, H, W, C)."
        )
    names = next((arrays.pop(key).tolist() for key in _CLASS_NAMES if key in arrays), None)
    for stack in stacks:
        split, images = split_within(stack), _pictures(arrays[stack], f"{stack} in {path}")
        others = {k: a for k, a in arrays.items() if k not in stacks and split_within(k) == split and 0 < a.ndim < 3}
        columns: dict[str, list[object]] = {"split": [split] * len(images)} if split else {}
        for key, array in others.items():
            is_label = not _LABEL_WORDS.isdisjoint(words(key)) or len(others) == 1
            if len(array) == len(images):
                columns |= _label_columns(array, names, path) if is_label else _fact_column(key, array)
            elif is_label:
                raise UserError(f"{path}: {key} has {len(array):,} labels for the {len(images):,} images in {stack}.")
        for row, image in enumerate(images):
            yield _encoded(image), {title: cells[row] for title, cells in columns.items()}


def is_pixel_table(path: Path) -> bool:
    """Whether `path` is a CSV file that holds the pictures themselves."""
    if path.suffix.lower() != ".csv":
        return False
    with _csv_lines(path) as lines, suppress(csv.Error, ValueError):
        header, first = islice(lines, 2)
        return bool(_pixel_columns(header, first))
    return False


def read_pixel_table(path: Path) -> Iterator[Entry]:
    """The square pictures at `path`: one cell of numbers each (FER-2013), or a column for each pixel (MNIST)."""
    records, rows = [], []
    with _csv_lines(path) as lines:
        header, first = islice(lines, 2)
        columns, head = _pixel_columns(header, first), [first]
        if all(map(str.isdigit, header)) and len(set(header)) < len(header):  # it is the first picture
            header, head = ["label"] * len(header), [header, first]
        others = [column for column in range(len(header)) if column not in columns]
        for number, line in enumerate(chain(head, lines), 3 - len(head)):
            try:
                rows.append(np.array(" ".join(line[columns.start : columns.stop]).replace(",", " ").split(), "f4"))
                records.append({header[column]: line[column] for column in others})
            except (ValueError, IndexError):
                raise UserError(f"{path}:{number}: a cell is missing, or a pixel is no number.") from None
            if len(rows[-1]) != len(rows[0]):
                raise UserError(f"{path}:{number}: {len(rows[-1]):,} pixels, where the first row has {len(rows[0]):,}.")
    yield from zip(map(_encoded, _pictures(np.stack(rows), str(path))), records, strict=True)


@contextmanager
def _csv_lines(path: Path) -> Iterator[Iterator[list[str]]]:
    limit = csv.field_size_limit(1 << 24)  # a whole picture may be in one cell
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            yield ([cell.strip(" []") for cell in line] for line in csv.reader(file) if line)
    finally:
        csv.field_size_limit(limit)


def _pixel_columns(header: list[str], first: list[str]) -> range:
    for column, cell in enumerate(first[: len(header)]):
        if (
            _NUMBERS.fullmatch(cell)
            and len(cell.replace(",", " ").split()) >= _SMALLEST
            and not _NO_PIXELS_TITLE.search(header[column])
        ):
            return range(column, column + 1)
    if len(first) < _SMALLEST or len(header) != len(first):
        return range(0)
    titled = [column for column, title in enumerate(header) if _PIXEL_TITLE.fullmatch(title)]
    if len(titled) == len(header) and _square(len(header) - 1) and all(map(str.isdigit, header)):
        return range(1, len(header))  # no header: MNIST's CSV files begin each row with the label
    is_block = titled and titled[-1] - titled[0] + 1 == len(titled) and _square(len(titled))
    # 0/1 columns for 100 numbered classes look the same, but stand beside a file name.
    has_file = any(re.search("file|path|image|img", title, re.I) for title in header)
    return range(titled[0], titled[-1] + 1) if is_block and not (has_file and header[titled[0]].isdigit()) else range(0)


def _square(count: int) -> tuple[int, int, int] | None:
    """The shape of a square grey or RGB picture with this many numbers."""
    for channels in (1, 3):
        if count >= _SMALLEST and (side := isqrt(count // channels)) ** 2 * channels == count:
            return side, side, channels
    return None


def _holds_images(array: np.ndarray) -> bool:
    is_flat = array.ndim == 2 and _square(array.shape[1]) is not None
    return array.dtype.kind in "biuf" and len(array.shape) > 0 and len(array) > 0 and (array.ndim in (3, 4) or is_flat)


def _pictures(array: np.ndarray, name: str) -> np.ndarray:
    """(N, H, W) or (N, H, W, C), in 8 bits where that loses nothing that a picture shows."""
    if array.ndim == 2:
        if not (shape := _square(array.shape[1])):
            raise UserError(f"{name} has {array.shape[1]:,} numbers for each image, which make no square picture.")
        array = array.reshape(len(array), *shape)
    if array.ndim == 4 and array.shape[3] not in (1, 3, 4):
        if array.shape[1] not in (1, 3, 4):
            raise UserError(f"{name} has the shape {array.shape}: volumes or many bands, and no grey or RGB pictures.")
        array = array.transpose(0, 2, 3, 1)
    array = array[..., 0] if array.ndim == 4 and array.shape[3] == 1 else array
    low, high = float(array.min()), float(array.max())
    if array.dtype == np.uint8:
        return array
    if low >= 0 and high <= 255 and array.dtype != np.uint16:
        return np.rint(array * (np.float32(255) if high <= 1 else np.float32(1))).astype(np.uint8)
    if array.ndim == 4 or not np.isfinite([low, high]).all():
        raise UserError(f"{name} has values from {low:g} to {high:g}. Scale them to 0..255 or 0..1.")
    return array.astype(np.float32)


def _encoded(picture: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "PNG" if picture.dtype == np.uint8 else "TIFF", compress_level=1)
    return file.getvalue()


def _label_columns(array: np.ndarray, names: list[str] | None, path: Path) -> dict[str, list[object]]:
    if array.dtype.kind == "f" and np.array_equal(array, np.rint(array)):
        array = array.astype(int)
    if array.ndim == 2 and array.shape[1] > 1:
        titles = names if names and len(names) == array.shape[1] else range(array.shape[1])
        return {str(title): array[:, column].astype(str).tolist() for column, title in enumerate(titles)}
    labels = array.ravel()
    if names and labels.dtype.kind in "iu":
        return {"label": [class_name(label, names, path) for label in labels.tolist()]}
    return {"label": labels.astype(str).tolist()}


def _fact_column(key: str, array: np.ndarray) -> dict[str, list[object]]:
    title = "_".join(word for word in words(key) if not split_within(word)).removesuffix("s")
    return {title: array.ravel().astype(str).tolist()} if array.size == len(array) else {}


def class_name(number: int, names: list[str], path: Path) -> str | None:
    """The class with this `number` among the `names` that the file at `path` gives."""
    if number >= len(names):
        raise UserError(
            f"{path} has the label {number}, but names only {len(names)} classes: {listed(map(str, names))}."
        )
    return str(names[number]) if number >= 0 else None  # -1 marks a hidden test label
