"""`cnn check`: planted copies and wrong labels in the flowers, and its speed beside CleanVision."""

import argparse
import random
import shutil
from pathlib import Path
from statistics import median

from measure import CNN, describe_machine, scratch, show, timed
from PIL import Image

CLEANVISION = """
import sys
from cleanvision import Imagelab
lab = Imagelab(data_path=sys.argv[1])
lab.find_issues({"exact_duplicates": {}, "near_duplicates": {}} if len(sys.argv) > 2 else None, n_jobs=2)
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("flowers", type=Path)
parser.add_argument("cats_dogs", type=Path)
parser.add_argument("--peer", type=Path, help="the Python of an environment with CleanVision")
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
rng = random.Random(0)


def check(data: Path, *flags: str):
    with scratch() as page:
        return timed(*CNN, "check", data, "--format", "json", "--out", page / "check.html", *flags, allow=3)


def copy_of(data: Path, work: Path) -> list[Path]:
    return sorted(shutil.copytree(data, work / "data").rglob("*.jpg"))


describe_machine()
own = [f for f in check(arguments.flowers, "--no-labels").json["findings"] if f["paths"]]
for finding in own:
    show(f"{finding['kind']}: {finding['detail']}: {', '.join(Path(path).name for path in finding['paths'])}")

with scratch() as work:
    planted = set()
    for original in rng.sample(copy_of(arguments.flowers, work), 300):
        image, scale = Image.open(original), rng.choice([0.25, 0.5, 0.75, 1, 1.5])
        copy = original.with_name(f"{original.stem}-copy{rng.choice(['.jpg', '.jpg', '.webp', '.png'])}")
        size = round(image.width * scale), round(image.height * scale)
        image.resize(size, rng.choice([Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])).save(
            copy, quality=rng.randint(40, 95)
        )
        planted.add(frozenset((original.name, copy.name)))
    groups = {frozenset(Path(p).name for p in f["paths"]) for f in check(work / "data", "--no-labels").json["findings"]}
    genuine = [frozenset(Path(path).name for path in finding["paths"]) for finding in own]
    found = sum(any(pair <= group for group in groups) for pair in planted)
    false = sum(group not in planted and not any(known <= group for known in genuine) for group in groups if group)
    show(f"Planted copies found: {found} of {len(planted)}; false groups: {false} of {len(groups)}")

with scratch() as work:
    photos, changed = copy_of(arguments.flowers, work), set()
    for photo in rng.sample(photos, len(photos) // 20):
        other = rng.choice(sorted({path.parent for path in photos} - {photo.parent}))
        changed.add(str(photo.rename(other / f"moved-{photo.name}")))
    run = check(work / "data")
    flagged = {f["paths"][0] for f in run.json["findings"] if f["kind"] == "wrong_label"}
    hits = len(flagged & changed)
    show(f"Changed labels: recall {hits / len(changed):.1%}, precision {hits / len(flagged):.1%}, {run.seconds:.0f} s")

if arguments.peer:
    peer = arguments.peer, "-c", CLEANVISION, arguments.cats_dogs
    rounds = [
        (check(arguments.cats_dogs, "--no-labels").seconds, timed(*peer).seconds, timed(*peer, "duplicates").seconds)
        for _ in range(arguments.rounds)
    ]
    ours, default, duplicates = (median(times) for times in zip(*rounds, strict=True))
    show(
        f"cnn {ours:.1f} s; CleanVision {default:.1f} s ({default / ours:.1f}), "
        f"duplicates only {duplicates:.1f} s ({duplicates / ours:.1f})"
    )
