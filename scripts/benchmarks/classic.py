"""The classic cats-and-dogs network: epoch time beside a plain PyTorch script, and test accuracy."""

import argparse
import sys
from pathlib import Path
from statistics import median

from measure import CONFIGS, HERE, describe_machine, epochs, scratch, show, timed, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with training_set/ and test_set/")
parser.add_argument("--rounds", type=int, default=3, help="of one timed epoch each, in turn")
parser.add_argument("--seeds", type=int, default=3, help="full runs of the shipped config")
arguments = parser.parse_args()
data, config = arguments.data.resolve(), CONFIGS / "cats_dogs.yaml"

describe_machine()
with scratch() as work:
    show("Round", "Plain PyTorch epoch", "cnn epoch", "Ratio")
    ratios = []
    for number in range(1, arguments.rounds + 1):
        plain = timed(sys.executable, HERE / "plain_train.py", data / "training_set", data / "test_set", 2).json
        # The same work in each epoch: 8,000 images trained on and 2,000 scored. The first epoch is the warm-up.
        same = f"data.path={data / 'training_set'}", f"data.val={data / 'test_set'}", "train.epochs=2"
        train(config, work / f"round{number}", *same, "--device=cpu")
        theirs, ours = plain["seconds"][-1], epochs(work / f"round{number}")[-1]["seconds"]
        ratios.append(theirs / ours)
        show(number, f"{theirs:.1f} s", f"{ours:.1f} s", f"{ratios[-1]:.2f}")
    if ratios:
        show(f"\nMedian ratio: {median(ratios):.2f}\n")
    for seed in range(arguments.seeds):
        run = train(config, work / f"seed{seed}", f"data.path={data}", f"train.seed={seed}", "--device=cpu")
        show(f"Seed {seed}: {run.json['test']['accuracy']:.1%} on the test photos, whole process {run.seconds:.0f} s")
