"""What cnn adds to torch's own work: in a ResNet-18 training step, and before a second run's first step."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch
import yaml
from measure import CONFIGS, describe_machine, epochs, scratch, show, train

import cnncli
from cnncli.nn.device import tune_for_training

TORCH_ALONE = "import torch; torch.optim.AdamW(torch.nn.Linear(1, 1).parameters()); print('ready', flush=True)"
FIRST_STEP = """
import gc, os
gc.set_threshold(100_000)  # as `main` does, before anything is imported
from cnncli.cli import main
from cnncli.training.learner import Learner
Learner.step = lambda *_: (print("ready", flush=True), os._exit(0))
main()
"""


def convolution_peak(dtype: torch.dtype) -> float:
    """The best GFLOP/s of a few large convolutions."""
    rates = []
    for channels, side in ((128, 28), (256, 14), (256, 28), (512, 14)):
        maps, filters = (
            torch.randn(shape).to(dtype, memory_format=torch.channels_last)
            for shape in ((32, channels, side, side), (channels, channels, 3, 3))
        )
        times = []
        for _ in range(11):
            started = time.perf_counter()
            torch.conv2d(maps, filters, padding=1)
            times.append(time.perf_counter() - started)
        rates.append(2 * 32 * side**2 * filters.numel() / median(times) / 1e9)
    return max(rates)


def resnet_step(data: Path, precision: str) -> None:
    config = {
        "data": {"path": str(data), "size": 224},
        "model": [{"pretrained": "resnet18"}],
        "train": {"finetune": "full", "epochs": 2, "precision": precision},
    }
    operations = 6 * sum(row.multiply_adds for row in cnncli.summary(config, classes=2))
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    before = convolution_peak(dtype)
    with scratch() as work:
        (work / "config.yaml").write_text(yaml.safe_dump(config))
        train(work / "config.yaml", work / "run", "--device=cpu")
        rate = epochs(work / "run")[-1]["images_per_second"] * operations / 1e9
    peak = (before + convolution_peak(dtype)) / 2
    show(f"ResNet-18 in {precision}: {rate:.0f} GFLOP/s, which is {rate / peak:.0%} of the peak of {peak:.0f}")


def until_ready(*words: object) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        if process.stdout.readline().strip() != b"ready":
            sys.exit(f"{words[1:]} failed")
        return time.perf_counter() - started


def second_start(data: Path) -> None:
    with scratch() as work:
        command = FIRST_STEP, "train", CONFIGS / "cifar10.yaml", "--set", f"data.path={data}", "--device", "cpu"
        rounds = [(until_ready(TORCH_ALONE), until_ready(*command, "--out", work / str(n))) for n in range(6)]
    alone, ours = (median(times) for times in zip(*rounds[1:], strict=True))  # the first fills the cache
    show(f"First step after {ours:.2f} s; torch and an optimizer alone take {alone:.2f} s ({ours - alone:+.2f} s)")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--photos", type=Path, help="a few hundred photos in class folders")
parser.add_argument("--cifar10", type=Path, help="its 60,000 images in folders")
arguments = parser.parse_args()
has_bf16 = describe_machine()
if arguments.photos:
    tune_for_training(torch.device("cpu"))
    for precision in ["bf16", "fp32"] if has_bf16 else ["fp32"]:
        resnet_step(arguments.photos.resolve(), precision)
if arguments.cifar10:
    second_start(arguments.cifar10.resolve())
