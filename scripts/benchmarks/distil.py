"""The default teacher, its default student, and the same student without the teacher. Whole processes, in turn."""

import argparse
import json
import random
import resource
import shutil
from pathlib import Path

from measure import CNN, describe_machine, scratch, show, timed, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="class folders")
parser.add_argument("--test", type=int, default=700, help="images to score, drawn at random")
parser.add_argument("--labelled", type=int, help="images to train and validate on; by default all the others")
parser.add_argument("--unlabelled", type=int, default=0, help="further images, which the student gets without labels")
parser.add_argument("--int8", action="store_true", help="also export the student in 8 bits, and score that")
parser.add_argument("--keep", type=Path, help="a folder for the runs; those that it holds are not trained again")
parser.add_argument("--set", action="append", default=[], help="a setting for the student")
arguments = parser.parse_args()


def lay_out(work: Path) -> None:
    images = sorted(arguments.data.glob("*/*.jpg"))
    random.Random(0).shuffle(images)
    counts = {"data/test": arguments.test, "inbox": arguments.unlabelled, "data/train": arguments.labelled}
    for part, count in counts.items():
        chosen = images[:count]
        images = images[len(chosen) :]
        for number, image in enumerate(chosen):
            target = work / part / ("" if part == "inbox" else image.parent.name) / f"{number}.jpg"
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image, target)


def cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def trained(run: Path, source: Path, *settings: str) -> dict:
    """The run's result, with its whole process's seconds. The cache stays warm from the teacher on, as a user's is."""
    record = run.with_suffix(".json")
    if not record.exists():
        before = cpu_seconds()
        done = train(source, run, *settings, cache=run.parent / "cache")
        record.write_text(json.dumps(done.json | {"wall": done.seconds, "cpu": cpu_seconds() - before}))
    return json.loads(record.read_text())


def show_run(name: str, result: dict, measured: dict) -> None:
    test, times = result["test"], (f"{result[kind]:.0f} s" for kind in ("wall", "cpu"))
    low, high = result["estimate"]["interval"]
    score = f"{test['accuracy']:.1%} of {test['images']} ({low:.1%} to {high:.1%})"
    show(name, f"{measured['bytes'] / 1e6:.1f} MB", f"{measured['images_per_second']:,.0f}", score, *times)


describe_machine()
with scratch() as temporary:
    work = (arguments.keep or temporary).absolute()
    if not (work / "data").exists():
        lay_out(work)
    teacher = trained(work / "teacher", work / "data")
    inbox = [f"data.unlabelled={work / 'inbox'}"] if arguments.unlabelled else []
    student = trained(work / "student", work / "data", f"--teacher={work / 'teacher'}", *inbox, *arguments.set)
    both = student["distillation"]
    show("Model", "model.onnx", "Images/s", "Test accuracy", "Training", "CPU time")
    show_run("Teacher", teacher, both["teacher"])
    show_run("Student", student, both["student"])
    alone = trained(work / "alone", work / "student/config.yaml", "train.teacher=null", "data.unlabelled=null")
    show_run("Student without the teacher", alone, both["student"])
    if arguments.int8:
        export = timed(*CNN, "export", "--model", work / "student", "--int8", "--format", "json").json
        scores = timed(*CNN, "evaluate", work / "data/test", "--model", export["path"], "--format", "json").json
        size, rate = export["int8"]["bytes"] / 1e6, export["int8"]["images_per_second"]
        show(
            "Student in int8",
            f"{size:.1f} MB",
            f"{rate:,.0f}",
            f"{scores['accuracy']:.1%} of {scores['images']}",
            "",
            "",
        )
    ratio = both["student"]["images_per_second"] / both["teacher"]["images_per_second"]
    show(f"\nThe student is {ratio:.0f} times as fast.")
