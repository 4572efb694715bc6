"""The `data` keys that say where the images and their labels are."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from cnncli.config.values import Text, absolute, number_if_possible
from cnncli.layers.options import Options, expecting

NAMED_DATA = ("digits", "mnist", "fashion-mnist", "cifar10")

# A column or a cell may be a number, which YAML does not leave as text.
Name = Annotated[Text, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
Paths = Annotated[Text | Annotated[list[Text], Field(min_length=1)], expecting("a path, or a list of paths")]


class ReadingOptions(Options):
    path: Paths | None = None
    """A folder, a label table, an archive, or digits, mnist, fashion-mnist or cifar10; or a list of these."""
    group: Name | None = None
    """What must not straddle splits: a table's column, `folder`, or a regular expression for file names."""
    exclude: Text | list[Text] | None = None
    """Images to leave out: a list of paths, or a text file with one on each line."""
    unlabelled: Text | None = None
    """With a teacher: a folder of images without labels, on which the student learns the teacher's answers."""
    task: Literal["auto", "single", "multi"] = "auto"
    """One label for each image, or any number."""
    labels: Literal["auto", "folders", "subfolders", "none"] = "auto"
    """Takes labels from folder or file names even beside a table, or from the folders inside those, or none."""
    subset: Name | None = None
    """The one to read, where the data holds several versions or Hugging Face configs."""
    tables: Text | list[Text] | None = None
    """The tables and lists to read, by their paths inside the data's folder. By default all; `[]` for none."""
    images: Text | None = None
    """Tables: the folder with the images, if it is not the table's own folder or one inside it."""
    image_column: Name | None = None
    """Tables: the column with the file names, where that is ambiguous."""
    label_column: Name | list[Name] | None = None
    """Tables: the column with the labels, or a list of 0/1 columns, where that is ambiguous."""
    label_separator: Text | None = None
    """Tables: what stands between the labels in a cell, if it is not a semicolon, comma or bar."""
    split_column: Name | None = None
    """Tables: the column with the splits, where that is ambiguous; `none` takes no splits from a table."""
    split_values: dict[Name, Literal["train", "val", "test", "unused"]] | None = None
    """Tables: what the split column's values mean, such as `{0: val, 1: test}`. Other unknown values mean train."""

    @property
    def paths(self) -> list[str]:
        return as_list(self.path)


def as_list(value: str | list[str] | None) -> list[str]:
    """The values of a key that takes one or several."""
    return [value] if isinstance(value, str) else value or []


def anchor_paths(data: dict[str, Any], folder: Path) -> None:
    """Make the paths in a `data` section absolute, starting from `folder`."""
    splits = (key for key in ("val", "test") if not isinstance(number_if_possible(data.get(key)), float))
    data |= {key: absolute(data[key], folder) for key in ("images", "exclude", "unlabelled", *splits) if key in data}
    if "path" in data:
        data["path"] = _source(data["path"], folder)


def _source(path: Any, folder: Path) -> Any:
    if isinstance(path, list | tuple):
        return [_source(item, folder) for item in path]
    name = str(path).lower().replace("_", "-").replace("cifar-10", "cifar10")
    return name if name in NAMED_DATA and not (folder / path).exists() else absolute(path, folder)
