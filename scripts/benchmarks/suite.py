"""`cnn train DATA` on several kinds of image, beside an earlier release and a fully fine-tuned timm model.

SUITE holds NAME/train and NAME/test, as class folders. "Changed" test images are dimmed by a fifth, halved in size
and saved at JPEG quality 60. The parts can be run apart: each adds its figures to the results file.
"""

import argparse
import json
import shlex
import sys
from contextlib import chdir
from pathlib import Path
from statistics import fmean

from measure import CNN, HERE, describe_machine, scratch, show, timed
from PIL import Image

PEER_TIMES = 3
STRANGERS = 50  # of each other set's test images, evenly spaced
COLUMNS = (
    "seconds",
    "accuracy",
    "balanced",
    "changed",
    "estimate",
    "unfamiliar",
    "unfamiliar changed",
    "strangers caught",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suite", type=Path)
parser.add_argument("--parts", nargs="*", choices=["cnn", "released", "timm"], default=["cnn"], help="none: only print")
parser.add_argument("--released", type=Path, help="a checkout of the earlier release")
parser.add_argument(
    "--peer", default="resnet18.a1_in1k", help=f"the timm model, which gets {PEER_TIMES} times cnn's time"
)
parser.add_argument("--sets", nargs="+", help="only these; the others still supply strangers")
parser.add_argument("--options", default="", help="for `cnn train`, such as '--time 20s'; listed as a model of its own")
parser.add_argument("--scratch", action="store_true", help="cnn trains the small stack of `cnn init --scratch`")
parser.add_argument("--times-only", action="store_true", help="train but do not predict, keeping earlier scores")
parser.add_argument("--results", type=Path, default=Path("suite.json"))
arguments = parser.parse_args()


def images(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*"))


def changed(test: Path, copy: Path) -> Path:
    for path in images(test):
        image = Image.open(path).convert("RGB").point(lambda value: round(0.8 * value))
        (folder := copy / path.parent.name).mkdir(parents=True, exist_ok=True)
        image.resize((image.width // 2, image.height // 2), Image.Resampling.BILINEAR).save(
            folder / f"{path.stem}.jpg", quality=60
        )
    return copy


def scores(labels: dict[str, str], test: Path, worse: Path) -> dict[str, float]:
    def right(folder: Path, pattern: str = "*/*") -> float:
        return 100 * fmean(labels[str(path)] == path.parent.name for path in folder.glob(pattern))

    recalls = [right(test, f"{folder.name}/*") for folder in test.iterdir()]
    return {"accuracy": right(test), "balanced": fmean(recalls), "changed": right(worse)}


def product(data: Path, work: Path, is_current: bool) -> dict[str, float]:
    source, options = data / "train", shlex.split(arguments.options) if is_current else []
    if arguments.scratch and is_current:
        timed(*CNN, "init", source, "--scratch", "--out", source := work / "stack.yaml")
    run = timed(*CNN, "train", source, "--out", work / "run", "--format", "json", "--device", "cpu", *options)
    if arguments.times_only:
        return {"seconds": run.seconds}
    test, worse = data / "test", changed(data / "test", work / "changed")
    others = [images(other / "test") for other in sets if other != data and is_current]
    strangers = [path for paths in others for path in paths[:: max(1, len(paths) // STRANGERS)][:STRANGERS]]
    asked = timed(*CNN, "predict", test, worse, *strangers, "--model", work / "run", "--format", "json")
    answers = {answer["path"]: answer for answer in map(json.loads, asked.output.splitlines())}
    # Accuracy is that of the likeliest class, also where the model would refuse the image.
    likeliest = {
        path: max(answer["probabilities"].items(), key=lambda item: item[1])[0] for path, answer in answers.items()
    }
    figures = {"seconds": run.seconds, **scores(likeliest, test, worse)}
    if is_current:
        figures["estimate"] = 100 * run.json["estimate"]["accuracy"]
        for column, paths in zip(COLUMNS[-3:], (images(test), images(worse), strangers), strict=True):
            figures |= {column: 100 * fmean(answers[str(path)]["unfamiliar"] for path in paths)} if paths else {}
    return figures


def peer(data: Path, work: Path) -> dict[str, float]:
    if data.name not in results.get("cnn", {}):
        parser.error("the timm part takes its time from the cnn part, so run that first")
    test, worse = data / "test", changed(data / "test", work / "changed")
    budget = PEER_TIMES * results["cnn"][data.name]["seconds"]
    found = timed(
        sys.executable, HERE / "timm_finetune.py", arguments.peer, budget, precision, data / "train", test, worse
    ).json
    return {"seconds": found["seconds"], **scores(found["labels"], test, worse)}


if "released" in arguments.parts and not arguments.released:
    parser.error("the released part needs --released")
sets = sorted(train.parent for train in arguments.suite.resolve().glob("*/train"))
results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
precision = "bf16" if describe_machine() else "fp32"
for data in (data for data in sets if data.name in (arguments.sets or [data.name])):
    for part in arguments.parts:
        # `python -m` takes the package from the current folder before any other.
        with scratch() as work, chdir(arguments.released if part == "released" else HERE.parents[1]):
            figures = peer(data, work) if part == "timm" else product(data, work, part == "cnn")
        name = f"cnn {'--scratch ' * arguments.scratch}{arguments.options}".strip() if part == "cnn" else part
        results.setdefault(name, {}).setdefault(data.name, {}).update(figures)
        arguments.results.write_text(json.dumps(results, indent=1))

show("Model", "Set", *(column.capitalize() for column in COLUMNS))
show(*["---"] * (2 + len(COLUMNS)))
for name, by_set in results.items():
    shared = [column for column in COLUMNS if all(column in figures for figures in by_set.values())]
    means = {column: fmean(figures[column] for figures in by_set.values()) for column in shared}
    for label, figures in (by_set | {"mean": means}).items():
        show(name, label, *(f"{figures[column]:.1f}" if column in figures else "" for column in COLUMNS))
