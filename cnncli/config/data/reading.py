"""The `data` keys that say where the images and their labels are."""

from pathlib import Path
from typing import Any, Literal

from cnncli.config.values import Text, absolute, number_if_possible
from cnncli.layers.options import Options

NAMED_DATA = ("digits", "mnist", "fashion-mnist", "cifar10")


class ReadingOptions(Options):
    path: Text | None = None
    """Class folders, split folders, a label table, or digits, mnist, fashion-mnist or cifar10."""
    group: Text | None = None
    """What must not straddle splits: a table's column, `folder`, or a regular expression for file names."""
    exclude: Text | list[Text] | None = None
    """Images to leave out: a list of paths, or a text file with one on each line."""
    task: Literal["auto", "single", "multi"] = "auto"
    """One label for each image, or any number."""
    images: Text | None = None
    """Tables: the folder with the images, if it is not the table's own folder or one inside it."""
    image_column: Text | None = None
    """Tables: the column with the file names, where that is ambiguous."""
    label_column: Text | list[Text] | None = None
    """Tables: the column with the labels, or a list of 0/1 columns, where that is ambiguous."""
    label_separator: Text | None = None
    """Tables: what stands between the labels in a cell, if it is not a semicolon, comma or bar."""


def anchor_paths(data: dict[str, Any], folder: Path) -> None:
    """Make the paths in a `data` section absolute, starting from `folder`."""
    name = str(data.get("path")).lower().replace("_", "-").replace("cifar-10", "cifar10")
    splits = (key for key in ("val", "test") if not isinstance(number_if_possible(data.get(key)), float))
    is_named = name in NAMED_DATA and not (folder / data["path"]).exists()
    data |= {key: absolute(data[key], folder) for key in ("path", "images", "exclude", *splits) if key in data}
    if is_named:
        data["path"] = name
