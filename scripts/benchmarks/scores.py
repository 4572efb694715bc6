"""Whether the estimate holds: groups found, random labels over related images, and other images of the same kind."""

import argparse
import json
import random
import time
from pathlib import Path

import numpy as np
from measure import CNN, CONFIGS, describe_machine, scratch, show, timed, train
from PIL import Image
from related_sets import KINDS, pair_recall, tile_shots

from cnncli.data.groups import find_groups
from cnncli.data.images import load_images
from cnncli.data.signatures import SIGNATURE, signatures_of
from cnncli.runtime.pixels import Preprocessing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=("groups", "random", "suite", "cost", "growth"))
parser.add_argument("data", type=Path, nargs="+", help="folders of photos; for suite, each with train/ and test/")
parser.add_argument("--stack", action="store_true", help="random: train a small layer stack, not the default model")
parser.add_argument("--kinds", nargs="+", default=list(KINDS))
parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
arguments = parser.parse_args()


def photos(folder: Path, count: int | None = None) -> list[Path]:
    found = sorted(path for path in folder.rglob("*") if path.suffix in (".jpg", ".png"))
    return random.Random(0).sample(found, min(count or len(found), len(found)))


def groups_of(paths: list[Path]) -> np.ndarray:
    return find_groups(signatures_of(load_images(list(map(str, paths)), Preprocessing(112, 112)))).group_id


def write_relatives(folder: Path, source: Path, kind: str, originals: int) -> list[list[Path]]:
    """Each original gets a random label, which its relatives share. No name tells what belongs together."""
    rng, groups = np.random.default_rng(0), []
    for photo, label in zip(photos(source, originals), rng.permutation(originals) % 2, strict=True):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        images = list(KINDS[kind](Image.open(photo).convert("RGB"), 8 if kind == "frames" else 4, rng))
        groups.append([folder / str(label) / f"{rng.integers(1 << 60):x}.jpg" for _ in images])
        for image, path in zip(images, groups[-1], strict=True):
            image.save(path, quality=90)
    return groups


def show_recall(name: str, groups: list[list[Path]]) -> None:
    found = groups_of([path for group in groups for path in group])
    truth = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    show(name, f"{pair_recall(found, truth):.0%}", f"{len(set(found))} for {len(groups)}", np.bincount(found).max())


def estimate_of(result: dict) -> tuple[float, float, float, str]:
    found = result["estimate"]
    low, high = found["interval"]
    words = f"{found['accuracy']:.1%} ({low:.1%} to {high:.1%}), {found['images']} images in {found['groups']} groups"
    return found["accuracy"], low, high, words


describe_machine()
for data in arguments.data:
    if arguments.part == "groups" and any(data.glob("MT_*")):
        show_recall(data.name, tile_shots(data))
    elif arguments.part == "groups":
        sizes = np.bincount(groups_of(photos(data, 4000)))
        show(f"{data.name} as it is", f"{sizes[sizes > 1].sum() / sizes.sum():.1%} in groups", "", sizes.max())
        for kind in arguments.kinds:
            with scratch() as work:
                show_recall(f"{data.name}, {kind}", write_relatives(work, data, kind, 100))
    elif arguments.part == "random":
        for kind in arguments.kinds:
            with scratch() as work:
                write_relatives(work / "data", data, kind, 30 if kind == "frames" else 60)
                stack = [
                    f"data.path={work / 'data'}",
                    "data.size=32",
                    "data.color=rgb",
                    "data.test=0",
                    "train.epochs=15",
                ]
                source, settings = (CONFIGS / "digits.yaml", stack) if arguments.stack else (work / "data", [])
                _, low, high, words = estimate_of(train(source, work / "run", *settings).json)
                show(kind, words, "covers 50%" if low <= 0.5 <= high else "MISSES 50%")
    elif arguments.part == "suite":
        with scratch() as work:
            value, low, high, words = estimate_of(train(data / "train", work / "run").json)
            answers = timed(*CNN, "predict", data / "test", "--model", work / "run", "--format", "json").output
            rows = [
                (row["probabilities"], Path(row["path"]).parent.name) for row in map(json.loads, answers.splitlines())
            ]
            test = np.mean([max(shares, key=shares.get) == label for shares, label in rows])
            show(data.name, words, f"{test:.1%}", f"{100 * (value - test):+.1f}", "covered" * bool(low <= test <= high))
    elif arguments.part == "cost":
        with scratch() as work:
            whole = train(data, work / "run").seconds
        images = load_images(list(map(str, photos(data))), Preprocessing(224, 224))
        started = time.perf_counter()
        find_groups(signatures_of(images)[np.random.default_rng().permutation(len(images.facts))])  # never cached
        spent = time.perf_counter() - started
        show(data.name, f"{spent:.1f} s of {whole:.0f} s", f"adds {spent / (whole - spent):.1%}")
    else:  # mixtures of two thumbnails each stand in for a large collection
        real = signatures_of(load_images(list(map(str, photos(data))), Preprocessing(64, 64)))["thumbnail"] // 2
        for count in arguments.sizes:
            made, rng = np.zeros(count, SIGNATURE), np.random.default_rng()
            made["thumbnail"] = real[rng.integers(len(real), size=count)]
            made["thumbnail"] += np.roll(real, 16, axis=1)[rng.integers(len(real), size=count)]
            started, used = time.perf_counter(), time.process_time()
            find_groups(made)
            each = (time.process_time() - used) / count
            show(f"{count:,}", f"{time.perf_counter() - started:.1f} s", f"{each * 1e3:.2f} ms of CPU an image")
