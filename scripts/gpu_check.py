"""Train, resume, evaluate, predict and export on a GPU, compare them with the CPU, and time a workload.

Needs no network, and takes under 8 minutes. The timed workload is the given folder with train/ and test/ (such as
CIFAR-10), or else generated images of CIFAR-10's size, beside a plain PyTorch loop on the same network.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cnncli

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
EVERY_AUGMENTATION = {"flip": "both", "rotate": 9, "hue": 0.02, "blur": 0.01, "erase": 0.2, "mixup": 0.1, "cutmix": 0.1}

failures = []


def expect(what: str, holds: bool) -> None:
    print("ok    " if holds else "FAILED", what, flush=True)
    if not holds:
        failures.append(what)


def compare(work: Path, device: str) -> None:
    def train(name: str, where: str = device, **settings: object) -> cnncli.Run:
        overrides = {f"train.{key}": value for key, value in ({"epochs": 6} | settings).items()}
        return cnncli.train(CONFIGS / "digits.yaml", out=work / name, overrides=overrides, device=where, quiet=True)

    reference = train("cpu", "cpu").result["test"]["accuracy"]
    variants = {"auto": {}, "fp32": {"precision": "fp32", "optimizer": "muon", "ema": 0.9, "accumulate": 2}}
    if device.startswith("cuda"):
        variants["fp16"] = {"precision": "fp16", "optimizer": "sgd", "clip": 1, "balance": "weights"}
        variants["compiled"] = {"compile": "always"}
    for name, settings in variants.items():
        accuracy = train(name, **settings).result["test"]["accuracy"]
        expect(f"train, {name}: {accuracy:.1%}, and {reference:.1%} on the CPU", accuracy > reference - 0.03)
    if "compiled" in variants:
        expect("compiling did not fall back", torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0)
    run = cnncli.train(resume=work / "auto", overrides={"train.epochs": 8}, device=device, quiet=True)
    expect("resume", [line["epoch"] for line in run.history] == list(range(1, 9)))
    here, on_cpu = (cnncli.evaluate(model=run, device=where) for where in (device, "cpu"))
    expect("evaluate agrees with training", here.scores.accuracy == run.result["test"]["accuracy"])
    answers = cnncli.load(run, device=device).predict(here.paths)
    found = np.array([list(answer.probabilities.values()) for answer in answers])
    gap = max(np.abs(values - on_cpu.probabilities).max() for values in (found, here.probabilities))
    expect(f"predict and evaluate differ from the CPU by {gap:.1e}", gap < 1e-3)
    difference = cnncli.export(run, out=work / "copy.onnx").difference
    expect(f"export differs by {difference:.1e}", difference < 1e-3)
    overrides = {"augment": EVERY_AUGMENTATION, "data.color": "rgb", "train.epochs": 3}
    run = cnncli.train(CONFIGS / "digits.yaml", out=work / "augmented", overrides=overrides, device=device, quiet=True)
    expect("every augmentation trains", run.history[-1]["train_loss"] < run.history[0]["train_loss"])


def generate(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for number in range(count):
        (place := folder / ("test" if number % 6 == 0 else "train") / str(number // 6 % 10)).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(rng.integers(0, 100, (32, 32, 3), np.uint8) + 15 * (number // 6 % 10)).save(
            place / f"{number}.png"
        )
    return folder


def time_workload(work: Path, data: Path, device: str) -> None:
    config, started = CONFIGS / "cifar10.yaml", time.perf_counter()
    run = cnncli.train(config, out=work / "timed", overrides={"data.path": data}, device=device, quiet=True)
    seconds, rate = time.perf_counter() - started, median(line["images_per_second"] for line in run.history)
    print(f"cnn: {rate:,.0f} images/s; {run.result['test']['accuracy']:.1%} on the test images after {seconds:.0f} s")

    augment = [v2.RandomHorizontalFlip(), v2.RandomCrop(32, 2, padding_mode="reflect")]
    images = ImageFolder(data / "train", v2.Compose([*augment, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]))
    loader = DataLoader(images, 256, shuffle=True, num_workers=min(8, os.cpu_count() or 1), persistent_workers=True)
    model = cnncli.build(config, len(images.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):  # the first epoch is the warm-up
        started = time.perf_counter()
        for batch, labels in loader:
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(batch.to(device)), labels.to(device))).backward()
            optimizer.step()
        loss.item()
    plain = len(images) / (time.perf_counter() - started)
    print(f"plain PyTorch: {plain:,.0f} images/s, so cnn is {rate / plain:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, mps, or cpu to try the script itself")
    parser.add_argument("--data", type=Path, help="a folder of 32x32 images with train/ and test/")
    parser.add_argument("--images", type=int, default=60_000, help="how many to generate without --data")
    arguments = parser.parse_args()
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device.")
    name = torch.cuda.get_device_name(arguments.device) if arguments.device.startswith("cuda") else arguments.device
    print(f"{name}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["CNN_CACHE_DIR"] = str(Path(folder, "cache"))
        compare(Path(folder), arguments.device)
        time_workload(
            Path(folder), arguments.data or generate(Path(folder, "data"), arguments.images), arguments.device
        )
    sys.exit(bool(failures))
