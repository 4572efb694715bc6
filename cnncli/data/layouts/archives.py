"""Files that hold many images: zip and tar archives, Parquet files, WebDataset shards, arrays and pixel tables.

Everything here takes images at random and by path. So each file is unpacked once into the cache: an archive of
folders as those folders, and the others as numbered images with a table, which is then read like any other.
"""

import csv
import json
import re
import shutil
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

from cnncli.config.data import Data
from cnncli.data.cache import unpacked
from cnncli.data.layouts.ambiguity import Ambiguous, Choice
from cnncli.data.layouts.arrays import Entry, class_name, is_pixel_table, read_npz, read_pixel_table
from cnncli.data.layouts.tables.grids import records_grid
from cnncli.data.layouts.tables.sheet import Sheet
from cnncli.data.reading import Evidence
from cnncli.data.split_names import split_within, words
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.formats import has_image_suffix
from cnncli.support import files
from cnncli.support.text import byte_size

_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz)$", re.I)
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?|(part|batch|shard|chunk)[-_]?\d+|[-_.]\d{3,}$|^\d+$", re.I)
_IMAGES_IN_A_FOLDER = 5000
_TABLE = "table.json"


def is_packed(file: str) -> bool:
    """Whether a `file` is named like an archive, of a kind that is read or not."""
    return bool(_TAR.search(file)) or file.lower().endswith((".zip", ".7z", ".rar"))


def holds_folders(path: Path) -> bool:
    """Whether `path` is an archive of ordinary files and folders."""
    return path.suffix.lower() == ".zip" or (bool(_TAR.search(path.name)) and not _is_shard(path))


def holds_records(path: Path) -> bool:
    """Whether `path` holds images together with their labels."""
    if _TAR.search(path.name):
        return _is_shard(path)
    return path.suffix.lower() in (".parquet", ".npz") or is_pixel_table(path)


def extract(archive: Path) -> Path:
    """The folder with the archive's files. It has the archive's name, which may be a split's or a class's."""
    name = _stem(archive)

    def write(folder: Path) -> None:
        (folder / name).mkdir(parents=True)
        room = shutil.disk_usage(folder).free * 0.9
        with _opened(archive):
            for member, size, open_member in _members(archive):
                if (room := room - size) < 0:
                    raise UserError(
                        f"{archive} does not fit on the disk of {folder.parent} ({byte_size(size)} for {member})."
                    )
                # A name from inside an archive could point anywhere.
                parts = PurePosixPath(member.replace("\\", "/")).parts
                target = folder.joinpath(name, *(part.replace(":", "_") for part in parts if part.strip("./ ")))
                target.parent.mkdir(parents=True, exist_ok=True)
                with open_member() as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)

    return unpacked(archive, _cache_name(archive, name), write) / name


def unpack(archive: Path, split: str | None, data: Data) -> tuple[Sheet, Path]:
    """The table of an archive that `holds_records`, and the folder that its paths start from.

    `data` may name the field of images. Each `split` has a folder of its own,
    so that a copy of the training file under another name is seen as a leak.
    """

    def write(folder: Path) -> None:
        records = []
        with _opened(archive):
            for number, (content, record) in enumerate(_entries(archive, data)):
                name = f"{number // _IMAGES_IN_A_FOLDER:04}/{number:07}.img"
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
                records.append({data.image_column or "image file": name, **record})
        if not records:
            raise UserError(f"{archive} holds no images.")
        files.write(folder / _TABLE, json.dumps(records, default=str))

    folder = unpacked(archive, _cache_name(archive, split, data.image_column), write)
    grid = records_grid(enumerate(json.loads((folder / _TABLE).read_bytes()), 1))
    return Sheet(archive, grid.header or [], grid.lines, image_column=0), folder


def one_set(archives: list[Path], root: Path, data: Data, evidence: Evidence) -> dict[Path, str | None]:
    """Those `archives` under `root` that are one set, each with its split. `evidence` is told of the others.

    `data.subset` chooses where there are several sets.
    """
    splits: dict[Path, str | None] = {}
    sets = defaultdict(list)
    for archive in archives:
        parts = [*archive.relative_to(root).parent.parts, _SHARD_NUMBER.sub("", _stem(archive))]
        splits[archive] = next(filter(None, map(split_within, reversed(parts))), None)
        names = (
            "_".join(w for w in words(part) if not split_within(w)) if split_within(part) else part for part in parts
        )
        # Shards are spread over folders for their size alone.
        sets[
            "" if _TAR.search(archive.name) else "/".join(name for name in names if name not in ("", "data", "default"))
        ].append(archive)
    if data.subset:
        chosen = [name for name in sets if data.subset == (name or "default")]
    else:  # beside files that name their splits, one that does not is no part of them, as `extra` or `unsupervised`
        chosen = [name for name in sets if any(splits[archive] == "train" for archive in sets[name])]
        chosen = chosen or [name for name in sets if not any(map(splits.get, sets[name]))] or list(sets)
    if len(chosen) != 1:
        choices = (
            Choice("subset", name or "default", listed((a.name for a in sets[name]), 2)) for name in chosen or sets
        )
        raise Ambiguous(f"{root} holds several data sets, or configs of one, which are not merged.", choices)
    kept = sets.pop(chosen[0])
    present = {splits[archive] for archive in kept}
    if not data.subset and len(sets) == len(others := [a for own in sets.values() for a in own]):
        kept += [archive for archive in others if splits[archive] and splits[archive] not in present]
    evidence.unused += [str(archive) for archive in archives if archive not in kept]
    return {archive: splits[archive] for archive in kept}


def _stem(archive: Path) -> str:
    return _TAR.sub("", archive.name) if _TAR.search(archive.name) else archive.stem


def _cache_name(archive: Path, *settings: str | None) -> str:
    """By content, since an archive can be relabelled and keep its size and date."""
    return f"archive-{files.digest(ascii((files.file_digest(archive), settings)).encode())[:16]}"


@contextmanager
def _opened(archive: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, csv.Error, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{archive} is damaged: {error}") from error
    except (RuntimeError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:  # as for a password
        raise UserError(f"Cannot unpack {archive}: {error}. Unpack it yourself, and name the folder.") from error


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes]]]]:
    """Each regular file's name and size, and a function that opens it."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in (info for info in zipped.infolist() if not info.is_dir()):
                yield _zip_name(info), info.file_size, partial(zipped.open, info)
    else:
        with tarfile.open(archive) as tar:
            for member in (member for member in tar if member.isfile()):
                yield member.name, member.size, partial(tar.extractfile, member)  # type: ignore[misc]


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without setting the flag for it, and Python then reads them as DOS text."""
    with suppress(UnicodeError):
        return info.filename.encode("cp437").decode()
    return info.filename


def _is_shard(archive: Path) -> bool:
    """WebDataset keeps what it says of an image in the files next to it, under the same name."""
    with _opened(archive):
        names = [PurePosixPath(name) for name, _, _ in islice(_members(archive), 20)]
    keys = [
        (str(name.parent), name.name.partition(".")[0]) for name in names if name.suffix in (".cls", ".json", ".txt")
    ]
    return any(
        has_image_suffix(name.name) and (str(name.parent), name.name.partition(".")[0]) in keys for name in names
    )


def _entries(archive: Path, data: Data) -> Iterator[Entry]:
    if _TAR.search(archive.name):
        entries = _shard(archive, data)
    elif archive.suffix.lower() == ".parquet":
        entries = _parquet(archive, data)
    elif archive.suffix.lower() == ".npz":
        entries = read_npz(archive)
    else:
        return read_pixel_table(archive)
    return ((content, {key: _literal(key, value) for key, value in record.items()}) for content, record in entries)


def _literal(key: str, value: Any) -> Any:
    """These formats have real lists, so "tench, Tinca tinca" is one label. In a list of its own, it stays that."""
    return [value] if isinstance(value, str) and value and re.search("label|class|cls", key, re.I) else value


def _library(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise UserError(
            f'This data needs one more package: pip install {package}, or pip install ".[{extra}]"'
        ) from None


def _image_field(names: list[str], pictures: list[str], data: Data, archive: Path) -> str:
    found = [name for name in names if name == data.image_column] if data.image_column else pictures
    if len(found) != 1:
        choices = (Choice("image_column", name, "holds images") for name in pictures)
        problem = "several fields of images" if len(found) > 1 else "no such field of images"
        raise Ambiguous(f"{archive} has {problem} among {listed(names, 10)}.", choices)
    return found[0]


def _parquet(archive: Path, data: Data) -> Iterator[Entry]:
    with _library("pyarrow.parquet", "parquet").ParquetFile(archive) as file:
        schema = file.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        pictures = [field.name for field in schema if "binary" in str(field.type)]
        image = _image_field(schema.names, pictures, data, archive)
        others = [name for name in schema.names if name not in pictures]

        def named(value: Any, feature: Any) -> Any:
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(value, list):
                return [named(item, feature) for item in value]
            return class_name(value, feature["names"], archive) if type(value) is int and "names" in feature else value

        for batch in file.iter_batches(64, columns=[image, *others]):
            for row in batch.to_pylist():
                content = row[image]["bytes"] if isinstance(row[image], dict) else row[image]
                yield content or b"", {name: named(row[name], features.get(name, {})) for name in others}


def _shard(archive: Path, data: Data) -> Iterator[Entry]:
    iterators = _library("webdataset.tariterators", "webdataset")
    with archive.open("rb") as stream:  # opened here, since the library would run a name that starts with "pipe:"
        for sample in iterators.group_by_keys(iterators.tar_file_expander([{"url": archive.name, "stream": stream}])):
            names = [name for name in sample if not name.startswith("__")]
            image = _image_field(names, [name for name in names if has_image_suffix(f".{name}")], data, archive)
            inner = json.loads(sample.get("json", "{}"))
            texts = (
                name
                for name in names
                if name != "json" and not has_image_suffix(f".{name}") and len(sample[name]) < 1000
            )
            record = {name: sample[name].decode(errors="replace") for name in texts}
            yield sample[image], (inner if isinstance(inner, dict) else {}) | record
