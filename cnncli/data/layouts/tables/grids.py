"""From a file to its cells: delimited text, lists with spaces, JSON and Excel workbooks."""

import csv
import io
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from cnncli.data.layouts.tables.cells import clean
from cnncli.runtime.errors import UserError
from cnncli.runtime.formats import has_image_suffix

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".lst", ".list")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, ".xlsx")
DELIMITERS = ",;\t|"

Record = dict[str, Any]


class UnreadableTable(UserError):
    """A file whose cells cannot be got at, so that there is no telling what it is about."""


class Line(NamedTuple):
    number: int
    cells: list[str]


@dataclass(frozen=True)
class Grid:
    lines: list[Line]
    header: list[str] | None = None  # where the format itself names the columns
    worksheet: str = ""


def read_text(path: Path) -> str:
    """The text of the table at `path`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UnreadableTable(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from None
    except OSError as error:
        raise UnreadableTable(f"Cannot read {path}: {error.strerror}.") from None


def delimited(path: Path, text: str, delimiter: str, most: int | None = None) -> list[Line]:
    """The lines of the `text` from `path`, cut at `delimiter`. With `most`, only so many, as far as they read."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines: list[Line] = []
    try:
        for cells in reader:
            if any(cleaned := [clean(cell) for cell in cells]):
                lines.append(Line(reader.line_num, cleaned))
            if len(lines) == most:
                break
    except csv.Error as error:
        if most is None:
            raise UserError(f"{path}:{reader.line_num}: {error}. Is a quotation mark left open?") from None
    return lines


def spaced(text: str, leading: int, most: int | None = None) -> list[Line]:
    """The first `most` lines of a `text` such as `path label`. The path follows `leading` cells, spaces and all."""
    lines = []
    for number, line in enumerate(islice(io.StringIO(text), most), 1):
        if (cells := clean(line).split()) and not cells[0].startswith("#"):
            end = next((i for i in range(leading, len(cells)) if has_image_suffix(cells[i])), leading) + 1
            lines.append(Line(number, [*cells[:leading], " ".join(cells[leading:end]), *cells[end:]]))
    widths = {len(cells) for _, cells in lines[2:]}
    if len(widths) > 1:  # the rest of each line is one label with spaces, or several labels
        return [Line(number, [*cells[: leading + 1], " ".join(cells[leading + 1 :])]) for number, cells in lines]
    width = max(widths, default=0)
    # A header may give the paths no title, as CelebA's does not.
    return [Line(n, ["", *cells] if n < 3 and len(cells) == width - 1 > 1 else cells) for n, cells in lines]


def workbook(path: Path) -> list[Grid]:
    """A grid for each worksheet of the Excel file at `path`."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # it warns of styles that it lacks
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            values = {sheet.title: list(sheet.iter_rows(values_only=True)) for sheet in sheets}
    except Exception as error:  # the library passes on whatever its zip and XML readers raise
        raise UnreadableTable(f"{path} is not an Excel workbook that can be read: {error}") from None
    lines = {name: [Line(n, list(map(_text, row))) for n, row in enumerate(rows, 1)] for name, rows in values.items()}
    return [Grid([line for line in found if any(line.cells)], worksheet=name) for name, found in lines.items()]


def json_grid(path: Path) -> Grid:
    """The records in the JSON or JSON lines at `path`."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        return records_grid(enumerate(_parsed(text, str(path)), 1))
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return records_grid((n, record) for n, line in lines for record in _parsed(f"[{line}]", f"{path}:{n}"))


def records_grid(numbered: Iterable[tuple[int, Record]]) -> Grid:
    """A grid with a column for each key of the `numbered` records."""
    records = list(numbered)
    header = list(dict.fromkeys(key for _, record in records for key in record))
    lines = [Line(number, [_text(record.get(key)) for key in header]) for number, record in records]
    return Grid(lines, list(map(clean, header)))


def read_pairs(path: Path) -> dict[str, str]:
    """A value for each key in the file at `path`, such as a class's name for its number. A list counts from 0."""
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return {cells[0]: cells[-1] for _, cells in json_grid(path).lines if len(cells) == 2}
    lines = [line for line in map(clean, read_text(path).split("\n")) if line]
    pairs = [re.split(r"\s*[,;:\t ]\s*", line, maxsplit=1) for line in lines]
    if len(pairs) > 1 and all(len(pair) == 2 for pair in pairs) and any(map(str.isdigit, pairs[-1][0])):
        return {key: value.strip('"') for key, value in pairs}
    return {str(number): line for number, line in enumerate(lines)}


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else clean(str(value))


def _parsed(text: str, where: str) -> list[Record]:
    try:
        return list(_records(json.loads(text)))
    except (ValueError, RecursionError) as error:
        raise UnreadableTable(f"{where} is not JSON: {getattr(error, 'msg', error)}.") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise UnreadableTable(f"{where} begins like an export of Label Studio or COCO, but has {error!r}.") from None


def _records(content: Any) -> Iterator[Record]:
    if isinstance(content, list):
        for item in content:
            if isinstance(item, dict):
                yield from _label_studio(item) if isinstance(item.get("data"), dict) else [item]
            else:
                yield {str(n): value for n, value in enumerate(item if isinstance(item, list) else [item], 1)}
    elif not isinstance(content, dict):
        return
    elif {"images", "annotations", "categories"} <= content.keys():
        yield from _coco(content)
    elif len(content) == 1 and isinstance(inner := next(iter(content.values())), list | dict):
        yield from _records(inner)
    else:  # from each file to its labels, or from each class or split to its files
        is_by_file = any(map(has_image_suffix, content)) or not all(isinstance(v, list) for v in content.values())
        for key, value in content.items():
            if is_by_file:
                yield {"file": key, **(value if isinstance(value, dict) else {"value": value})}
            else:
                yield from ({**record, "value": key} for record in _records(value))


def _label_studio(task: Record) -> Iterator[Record]:
    """A record for each annotation of a task. Its predictions are a model's, and no labels."""
    annotations = [each for each in task.get("annotations", []) if not each.get("was_cancelled")]
    for annotation in annotations or [{}]:
        chosen = [result for result in annotation.get("result", []) if "choices" in result["value"]]
        yield task["data"] | {result.get("from_name", "choice"): result["value"]["choices"] for result in chosen}


def _coco(content: Record) -> Iterator[Record]:
    names, labels = {category["id"]: category["name"] for category in content["categories"]}, defaultdict(list)
    for annotation in content["annotations"]:
        labels[annotation["image_id"]].append(names[annotation["category_id"]])
    return ({**image, "label": labels[image["id"]] or None} for image in content["images"])
