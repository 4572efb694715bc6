"""Time and memory as the images and the classes grow, and with a cache beyond memory, on generated images."""

import argparse
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from measure import CNN, describe_machine, epochs, scratch, show, timed, train
from PIL import Image

STACK = """
data: {size: %d, val: 0.02}
model: [{conv: {filters: 16, stride: 2}}, {pool: max}, {conv: 32}, global_pool]
train: {epochs: 1, batch_size: 256}
"""


def write_class(folder: Path, label: int, count: int, side: int) -> None:
    rng = np.random.default_rng(label)
    for number in range(count):
        (place := folder / str(label) / str(number // 5000)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 100, (side, side, 3), np.uint8) + 15 * label).save(place / f"{number}.bmp")


def generate(folder: Path, count: int, side: int) -> Path:
    with ProcessPoolExecutor() as pool:
        list(pool.map(write_class, [folder] * 10, range(10), [count // 10] * 10, [side] * 10))
    return folder


def drop_from_memory(paths: Iterable[Path]) -> None:
    """So that they are read from the disk, however long ago they were written. It needs Linux."""
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def megabytes(memory: list[tuple[float, int]], start: float = 0, end: float = 1) -> str:
    return f"{max(size for _, size in memory[int(start * len(memory)) : int(end * len(memory))]) / 1e6:,.0f} MB"


def growth(work: Path, images: Path) -> None:
    (config := work / "stack.yaml").write_text(STACK % 16)
    for count in (100_000, 1_000_000):
        if not (data := images / str(count)).exists():
            generate(data, count, 16)
        drop_from_memory(data.rglob("*.bmp"))
        run = train(config, work / f"run{count}", f"data.path={data}", watch_memory=True)
        show(f"Training on {count:,} images: {run.seconds:.0f} s, at most {megabytes(run.memory)}")
        if count == 100_000:
            job = timed(*CNN, "predict", data, "--model", work / f"run{count}", watch_memory=True)
            quarters = ", ".join(megabytes(job.memory, part / 4, (part + 1) / 4) for part in range(4))
            show(f"Predicting them: {job.seconds:.0f} s; memory by quarter of the job: {quarters}")


def flat(work: Path) -> None:
    (config := work / "stack.yaml").write_text(STACK % 32)
    settings = f"data.path={generate(work / 'data', 20_000, 32)}", "train.epochs=20", "augment.rotate=10"
    run = train(config, work / "run", *settings, watch_memory=True)
    # The last epoch ends when metrics.jsonl is last written, and the others lie before it.
    end, lines = (work / "run" / "metrics.jsonl").stat().st_mtime, epochs(work / "run")
    for first in (2, 10, 18):
        start, stop = (end - sum(line["seconds"] for line in lines[n:]) for n in (first - 1, first + 1))
        show(f"Epochs {first} and {first + 1}: {megabytes([m for m in run.memory if start <= m[0] <= stop])}")


def many_classes(work: Path) -> None:
    """The same 30,000 images in ever more classes."""
    (config := work / "stack.yaml").write_text(STACK % 16)
    files = sorted(generate(work / "data", 30_000, 16).rglob("*.bmp"))
    for count in (1000, 3000, 10_000):
        rows = (f"{file.relative_to(work)},c{number % count}\n" for number, file in enumerate(files))
        (table := work / f"{count}.csv").write_text("file,label\n" + "".join(rows))
        settings = f"data.path={table}", "data.val=0.34", "data.related=false"
        run = train(config, out := work / f"run{count}", *settings, watch_memory=True)
        job, size = timed(*CNN, "evaluate", "--model", out, watch_memory=True), (out / "result.json").stat().st_size
        figures = (f"{part.seconds:.0f} s, {megabytes(part.memory)}" for part in (run, job))
        show(f"{count:,} classes", *figures, f"result.json: {size / 1e6:.1f} MB")


def beyond_memory(work: Path, group: Path) -> None:
    """The cache is 4 GB. The control group, which the caller has limited to 1 GB, also counts cached file pages."""
    config = work / "stack.yaml"
    config.write_text(STACK.replace("stride: 2", "kernel: 4, stride: 4").replace("256", "32") % 224)
    settings = f"data.path={generate(work / 'data', 27_000, 16)}", "train.epochs=2"
    free = train(config, work / "free", *settings, cache=work / "cache")
    rows = max((work / "cache").rglob("*.rows"), key=lambda path: path.stat().st_size)
    drop_from_memory([rows])
    show(f"Cache: {rows.stat().st_size / 1e9:.2f} GB")
    enter = "sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group
    flags = [word for setting in settings for word in ("--set", setting)]
    held = timed(*enter, *CNN, "train", config, "--out", work / "held", *flags, cache=work / "cache")
    rates = [median(line["images_per_second"] for line in epochs(work / name)) for name in ("free", "held")]
    show(f"In memory: {rates[0]:,.0f} images/s ({free.seconds:.0f} s, with decoding)")
    show(f"Limited: {rates[1]:,.0f} images/s ({held.seconds:.0f} s), which is {rates[1] / rates[0]:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["growth", "flat", "classes", "beyond-memory"])
    parser.add_argument("--cgroup", type=Path, help="for beyond-memory, on Linux: a control group limited to 1 GB")
    parser.add_argument("--keep", type=Path, help="for growth: a folder that keeps the generated images for next time")
    arguments = parser.parse_args()
    describe_machine()
    with scratch() as folder:
        if arguments.part == "beyond-memory":
            beyond_memory(folder, arguments.cgroup)
        elif arguments.part == "growth":
            growth(folder, arguments.keep or folder)
        else:
            (flat if arguments.part == "flat" else many_classes)(folder)
