"""Hugging Face's Parquet files and WebDataset's tar shards.

Both are made for reading in order, and everything here takes images at random and by path. So each file is
unpacked once into the cache, one image at a time.
"""

import json
import tarfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from cnncli.config.data import Data
from cnncli.data.cache import unpacked
from cnncli.data.manifest import Manifest, Sample, canonical, split_within
from cnncli.runtime.errors import UserError, listed
from cnncli.runtime.formats import has_image_suffix
from cnncli.support import files
from cnncli.support.progress import log

_PATTERNS = ("*.parquet", "*.tar", "*.tar.gz", "*.tgz")
_LABEL_NAMES = ("label", "labels", "cls", "class")
_IMAGES_IN_A_FOLDER = 5000

Record = tuple[bytes, Any]  # an image file's content, and a label, a list of labels or None


def find_archives(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if any(map(path.match, _PATTERNS)) else []
    found = (file for pattern in _PATTERNS for depth in ("", "*/", "*/*/") for file in path.glob(depth + pattern))
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))


def read_archives(root: Path, archives: list[Path], data: Data) -> Manifest:
    samples, multi_label, unlabelled = [], data.task == "multi", 0
    for archive in archives:
        split = split_within(str(archive.relative_to(root))) or "train"
        folder = _unpack(archive, data)
        for number, label in enumerate(json.loads((folder / "labels.json").read_bytes())):
            if label is None:
                unlabelled += 1
                continue
            multi_label |= isinstance(label, list)
            labels = tuple(canonical(str(name)) for name in (label if isinstance(label, list) else [label]))
            samples.append(Sample(str(_place(folder, number)), labels, split))
    if unlabelled:
        log.warning(f"Left out {unlabelled:,} images without a label.")
    return Manifest(samples, multi_label)


def _unpack(archive: Path, data: Data) -> Path:
    def write(folder: Path) -> None:
        labels = []
        try:
            for number, (content, label) in enumerate(
                (_parquet if archive.suffix == ".parquet" else _shard)(archive, data)
            ):
                _place(folder, number).parent.mkdir(parents=True, exist_ok=True)
                _place(folder, number).write_bytes(content)
                labels.append(label)
        except (ValueError, tarfile.TarError, EOFError) as error:
            raise UserError(f"{archive} is damaged: {error}") from error
        files.write_json(folder / "labels.json", labels)

    stat = archive.stat()
    state = archive.resolve(), stat.st_size, stat.st_mtime_ns, data.image_column, data.label_column
    return unpacked(f"archive-{files.digest(ascii(state).encode())[:16]}", write)


def _place(folder: Path, number: int) -> Path:
    """Named by position: a name from inside an archive could point anywhere."""
    return folder / str(number // _IMAGES_IN_A_FOLDER) / f"{number}.img"


def _library(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise UserError(
            f'This data needs one more package: pip install {package}, or pip install ".[{extra}]"'
        ) from None


def _one_of(names: list[str], chosen: Any, likely: list[str], key: str, archive: Path) -> str:
    found = [name for name in names if name == chosen] if chosen else likely
    if len(found) != 1:
        raise UserError(f"{archive} has the fields {listed(names, 10)}. Set data.{key} to one of them.")
    return found[0]


def _parquet(archive: Path, data: Data) -> Iterator[Record]:
    with _library("pyarrow.parquet", "parquet").ParquetFile(archive) as file:
        schema = file.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        pictures = [field.name for field in schema if "binary" in str(field.type)]
        image = _one_of(schema.names, data.image_column, pictures, "image_column", archive)
        label = _one_of(
            schema.names, data.label_column, [n for n in schema.names if n in _LABEL_NAMES], "label_column", archive
        )
        feature = features.get(label, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)

        def named(value: Any) -> Any:
            if isinstance(value, list):
                return [named(item) for item in value]
            if not isinstance(value, int) or "names" not in feature:
                return value
            return feature["names"][value] if value >= 0 else None  # -1 marks a hidden test label

        for batch in file.iter_batches(64, columns=[image, label]):
            for row in batch.to_pylist():
                content = row[image]["bytes"] if isinstance(row[image], dict) else row[image]
                yield content or b"", named(row[label])


def _shard(archive: Path, data: Data) -> Iterator[Record]:
    iterators = _library("webdataset.tariterators", "webdataset")
    with archive.open("rb") as stream:  # opened here, since the library would run a name that starts with "pipe:"
        for sample in iterators.group_by_keys(iterators.tar_file_expander([{"url": archive.name, "stream": stream}])):
            names = [name for name in sample if not name.startswith("__")]
            if "json" in names and isinstance(inner := json.loads(sample["json"]), dict):
                sample, names = inner | sample, names + list(inner)
            image = _one_of(
                names, data.image_column, [n for n in names if has_image_suffix(f".{n}")], "image_column", archive
            )
            likely = [name for name in _LABEL_NAMES if name in names][:1]
            label = (
                sample[_one_of(names, data.label_column, likely, "label_column", archive)]
                if likely or data.label_column
                else None
            )
            yield sample[image], label.decode() if isinstance(label, bytes) else label
