"""`cnn predict` beside a plain PyTorch script on the same weights. Whole processes, in turn."""

import argparse
import sys
import warnings
from pathlib import Path
from statistics import median

import torch
from measure import CNN, HERE, describe_machine, large_photo, scratch, show, timed

import cnncli

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder of 2,000 JPEGs")
parser.add_argument("runs", type=Path, nargs="+", help="finished runs")
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
photos = sorted(arguments.photos.rglob("*.jpg"))

describe_machine()
with scratch() as work:
    (work / "large").mkdir()
    for number in range(100):
        large_photo(photos, number).save(work / "large" / f"{number}.jpg", quality=90)
    jobs = {"one image": photos[0], f"{len(photos):,} JPEGs": arguments.photos, "100 of 12 megapixels": work / "large"}

    show("Model", "Job", "Plain PyTorch", "cnn", "Ratio", "cnn, int8", "Ratio")
    for run in arguments.runs:
        loaded = cnncli.load(run)
        model, card = loaded.network.sequential(), loaded.card
        with warnings.catch_warnings(action="ignore"):
            torch.jit.trace(model, torch.rand(2, 3, *card.preprocessing.shape[:2])).save(work / "model.pt")
        int8 = timed(*CNN, "export", "--model", run, "--int8", "--max-drop", 100, "--out", work / "int8.onnx")
        for job, source in jobs.items():
            commands = [
                (sys.executable, HERE / "plain_predict.py", work / "model.pt", card.preprocessing.height, source),
                (*CNN, "predict", source, "--device", "cpu", "--model", run),
                (*CNN, "predict", source, "--model", work / "int8.onnx"),
            ]
            repeats = max(5, arguments.rounds) if job == "one image" else arguments.rounds
            rounds = [[timed(*command).seconds for command in commands] for _ in range(repeats)]
            plain, *ours = (median(times) for times in zip(*rounds, strict=True))
            show(run.name, job, f"{plain:.1f} s", *(cell for t in ours for cell in (f"{t:.2f} s", f"{plain / t:.1f}")))
        show(f"\n{int8.output}")
