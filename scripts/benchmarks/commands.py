"""Every command, as a whole process and as a call in a warm Python, on three very different data sets."""

import argparse
import os
import random
import sys
import time
from pathlib import Path

from measure import CNN, CONFIGS, describe_machine, large_photo, scratch, show, timed
from PIL import Image, ImageOps
from serve_load import running

import cnncli

STACK = ["data.size=32", "data.val=0.1", "train.epochs=1"]


def tiny(photos: list[Path], data: Path) -> None:
    for number, photo in enumerate(photos[:20] + photos[-20:]):
        (place := data / str(number // 20)).mkdir(parents=True, exist_ok=True)
        Image.open(photo).save(place / f"{number}.jpg")


def many_classes(photos: list[Path], data: Path) -> None:
    """Each class is ten small crops of one photo."""
    rng = random.Random(0)
    for label, photo in enumerate(rng.sample(photos, 1000)):
        (place := data / str(label)).mkdir(parents=True)
        image = Image.open(photo).convert("RGB").resize((48, 48))
        for number in range(10):
            ImageOps.crop(image, tuple(rng.randrange(8) for _ in range(4))).save(place / f"{number}.jpg")


def large(photos: list[Path], data: Path) -> None:
    for number in range(40):
        (place := data / str(number // 20)).mkdir(parents=True, exist_ok=True)
        large_photo(photos, number).save(place / f"{number}.jpg", quality=90)


def measure(data: Path, work: Path) -> dict[str, str]:
    config, run, image = CONFIGS / "cats_dogs_fast.yaml", work / "run", next(data.rglob("*.jpg"))
    settings = [f"data.path={data}", *STACK]
    flags, model = [word for setting in settings for word in ("--set", setting)], ("--model", run)
    few = sorted(data.iterdir())[:50]  # labelling costs a pass of the backbone at 224 px for each image
    commands = {
        "train CONFIG": (
            ["train", config, *flags, "--out", run],
            lambda: cnncli.train(config, overrides=settings, out=work / "a", quiet=True),
        ),
        "train DATA": (["train", data, "--out", work / "b"], lambda: cnncli.train(data, out=work / "c", quiet=True)),
        "evaluate DATA": (["evaluate", data, *model], lambda: cnncli.evaluate(data, model=run)),
        "predict IMAGE": (["predict", image, *model], lambda: cnncli.load(run).predict(image)),
        "predict DATA": (["predict", data, *model], lambda: cnncli.load(run).predict(data.rglob("*.jpg"))),
        "check --no-labels": (
            ["check", data, "--no-labels", "--out", work / "check.html"],
            lambda: cnncli.check(data, labels=False),
        ),
        "init": (["init", data, "--out", work / "a.yaml"], lambda: cnncli.init(data, out=work / "b.yaml")),
        "summary": (["summary", config, *flags], lambda: cnncli.summary(config, overrides=settings)),
        "preview": (
            ["preview", config, *flags, "--out", work / "a.png"],
            lambda: cnncli.preview(config, overrides=settings),
        ),
        "explain": (["explain", image, *model], lambda: cnncli.explain(image, model=run)),
        "similar": (["similar", image, *model], lambda: cnncli.similar(image, model=run)),
        "export": (["export", *model, "--out", work / "a.onnx"], lambda: cnncli.export(run, out=work / "b.onnx")),
        "compare": (["compare", run, work / "b"], lambda: cnncli.compare(run, work / "b")),
        "label --next 20": (
            ["label", *few, "--next", 20, "--labels", work / "a.csv", "--set", "data.labels=none"],
            lambda: cnncli.next_to_label(few, 20, labels=work / "b.csv", overrides=["data.labels=none"]),
        ),
        "check": (["check", data, "--out", work / "check.html"], lambda: cnncli.check(data)),
        "sweep --trials 2": (
            ["sweep", config, *flags, "--trials", 2, "--out", work / "d"],
            lambda: cnncli.sweep(config, overrides=[*settings, "sweep.trials=2"], out=work / "e"),
        ),
        "runs": (["runs", work], lambda: cnncli.list_runs(work)),
    }
    times = {}
    for name, (words, call) in commands.items():
        whole = timed(*CNN, *words, allow=3).seconds  # `check` has found something
        with scratch() as cold:
            os.environ["CNN_CACHE_DIR"], started = str(cold), time.perf_counter()
            call()
            times[name] = f"{whole:.1f} / {time.perf_counter() - started:.1f}"
        print(name, times[name], file=sys.stderr)
    with running(*CNN, "serve", *model) as server:
        return times | {"serve, until ready": f"{server.ready_seconds:.1f}"}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder with 1,000 JPEGs or more, from which the data is made")
photos = sorted(path for path in parser.parse_args().photos.resolve().rglob("*") if path.suffix.lower()[:3] == ".jp")
describe_machine()
with scratch() as folder:  # which does the imports
    tiny(photos, folder / "data")
    cnncli.train(folder / "data", out=folder / "run", quiet=True)
columns = {}
for title, make in (("40 photos", tiny), ("1,000 classes", many_classes), ("12 megapixels", large)):
    with scratch() as folder:
        make(photos, folder / "data")
        columns[title] = measure(folder / "data", folder / "work")
show("Seconds: process / call", *columns)
for command in columns["40 photos"]:
    show(f"`{command}`", *(times[command] for times in columns.values()))
