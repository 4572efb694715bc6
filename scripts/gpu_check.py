"""Train, resume, evaluate, predict and export on a GPU, compare them with the CPU, and time a workload.

Only the automatic choice needs the network, for its weights, and is skipped without them. The timed workload is the
given folder with train/ and test/ (such as CIFAR-10), or else generated images of CIFAR-10's size, beside a plain
PyTorch loop on the same network.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cnncli
from cnncli.nn.device import choose_device

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
EVERY_AUGMENTATION = {"flip": "both", "rotate": 9, "hue": 0.02, "blur": 0.01, "erase": 0.2, "mixup": 0.1, "cutmix": 0.1}
LAYERS = [
    {"whiten": {"kernel": 2}},
    {"conv": {"filters": 16, "padding": "same", "padding_mode": "reflect", "batchnorm": True}},
    {"branches": [[{"depthwise": {"padding": "same"}}], [{"pool": {"size": 2, "stride": 1, "padding": "same"}}]]},
    {"residual": [{"conv": {"filters": 16, "padding": "same"}}, {"squeeze_excite": 4}]},
    "layernorm",
    "global_pool",
]

failures = []


def expect(what: str, holds: bool) -> None:
    print("ok    " if holds else "FAILED", what, flush=True)
    if not holds:
        failures.append(what)


def probabilities(run: cnncli.Run, images: list[str], device: str) -> np.ndarray:
    return np.array([list(answer.probabilities.values()) for answer in cnncli.load(run, device=device).predict(images)])


def expect_same_answers(what: str, run: cnncli.Run, images: list[str], device: str) -> None:
    gap = np.abs(probabilities(run, images, device) - probabilities(run, images, "cpu")).max()
    expect(f"{what}: predictions differ from the CPU's by {gap:.1e}", gap < 1e-3)


def expect_learning(what: str, run: cnncli.Run) -> None:
    first, *_, last = (line["train_loss"] for line in run.history)
    expect(f"{what}: the loss goes from {first:.3f} to {last:.3f}", last < first)


def colours(work: Path) -> tuple[Path, list[str]]:
    """A folder of three classes that any network tells apart, and a few of its images."""
    folder, rng = work / "colours", np.random.default_rng(0)
    for number in range(0 if folder.exists() else 72):
        pixels = rng.integers(0, 140, (8, 8, 3), np.uint8)
        pixels[..., number % 3] += 100
        (place := folder / ("test" if number >= 60 else "train") / "rgb"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((64, 64)).save(place / f"{number}.png")
    return folder, sorted(map(str, folder.glob("test/*/*")))


def train(work: Path, source: object, device: str, **options: Any) -> cnncli.Run:
    return cnncli.train(source, out=Path(tempfile.mkdtemp(dir=work), "run"), device=device, quiet=True, **options)


def small(work: Path, model: list[Any], size: int = 32, **settings: object) -> dict[str, Any]:
    return {"data": {"path": str(colours(work)[0]), "size": size}, "model": model, "train": settings}


def check_training(work: Path, device: str) -> None:
    def digits(where: str = device, **settings: object) -> cnncli.Run:
        overrides = {f"train.{key}": value for key, value in ({"epochs": 6} | settings).items()}
        return train(work, CONFIGS / "digits.yaml", where, overrides=overrides)

    reference = digits("cpu").result["test"]["accuracy"]
    variants = {"auto": {}, "fp32": {"precision": "fp32", "optimizer": "muon", "ema": 0.9, "accumulate": 2}}
    if device.startswith("cuda"):
        variants["fp16"] = {"precision": "fp16", "optimizer": "sgd", "clip": 1, "balance": "weights"}
        variants["compiled"] = {"compile": "always"}
    runs = {name: digits(**settings) for name, settings in variants.items()}
    for name, run in runs.items():
        accuracy = run.result["test"]["accuracy"]
        expect(f"train, {name}: {accuracy:.1%}, and {reference:.1%} on the CPU", accuracy > reference - 0.03)
    if "compiled" in variants:
        expect("compiling did not fall back", torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0)
    run = cnncli.train(resume=runs["auto"], overrides={"train.epochs": 8}, device=device, quiet=True)
    expect("resume", [line["epoch"] for line in run.history] == list(range(1, 9)))
    here, on_cpu = (cnncli.evaluate(model=run, device=where) for where in (device, "cpu"))
    expect("evaluate agrees with training", here.scores.accuracy == run.result["test"]["accuracy"])
    gap = np.abs(here.probabilities - on_cpu.probabilities).max()
    expect(f"evaluate differs from the CPU by {gap:.1e}", gap < 1e-3)
    difference = cnncli.export(run, out=work / "copy.onnx").difference
    expect(f"export differs by {difference:.1e}", difference < 1e-3)


def check_layers(work: Path, device: str) -> None:
    """The less usual layers, with every augmentation, focal loss and RMSprop; then several labels for each image."""
    settings = small(work, LAYERS, epochs=6, batch_size=16, loss="focal", optimizer="rmsprop")
    run = train(work, settings | {"augment": EVERY_AUGMENTATION}, device)
    expect_learning("layers", run)
    folder, images = colours(work)
    expect_same_answers("layers", run, images, device)
    rows = (
        f"{path},{path.parent.name};{'even' if n % 2 else 'odd'}" for n, path in enumerate(folder.glob("train/*/*"))
    )
    (table := work / "labels.csv").write_text("\n".join(["file,labels", *rows]), encoding="utf-8")
    run = train(work, small(work, LAYERS, epochs=6, batch_size=16), device, overrides={"data.path": str(table)})
    expect_learning("multi-label", run)
    expect_same_answers("multi-label", run, images, device)


def check_backbones(work: Path, device: str) -> None:
    """With random weights, which need no download and take the same paths. VGG at 64 px pools unevenly."""
    for name, options, settings in (
        ("resnet18", {}, {"finetune": "frozen", "epochs": 0}),
        ("resnet18", {}, {"finetune": "partial", "epochs": 1}),
        ("vit_tiny_patch16_224", {"blocks": "auto", "pooling": "auto"}, {"finetune": "frozen", "epochs": 0}),
        ("vit_tiny_patch16_224", {"blocks": [2, 4]}, {"finetune": "full", "epochs": 1}),
        ("vgg11", {}, {"finetune": "frozen", "epochs": 0}),
    ):
        if not (weights := work / f"{name}.safetensors").exists():
            torch.manual_seed(0)
            save_file(timm.create_model(name).state_dict(), weights)
        model = [{"pretrained": {"name": name, "weights": str(weights), **options}}]
        run, what = train(work, small(work, model, 64, **settings), device), f"{name}, {settings['finetune']}"
        expect(f"{what}: {run.result['test']['accuracy']:.0%}", run.result["test"]["accuracy"] > 0.8)
        expect_same_answers(what, run, colours(work)[1], device)


def check_tools(work: Path, device: str) -> None:
    """What works on a trained model: embeddings, similar images, explanations, comparison and distillation."""
    folder, images = colours(work)
    settings = small(work, LAYERS, epochs=6, batch_size=16)
    run = train(work, settings, device)
    here, on_cpu = (cnncli.load(run, device=where) for where in (device, "cpu"))
    expect("embeddings", np.allclose(here.embed(images), on_cpu.embed(images), atol=1e-3))
    odd = [*images, np.random.default_rng(0).choice(np.uint8([0, 255]), (32, 32, 3))]
    expect("unfamiliar images", len({tuple(a.unfamiliar for a in model.predict(odd)) for model in (here, on_cpu)}) == 1)
    nearest = [cnncli.similar(images[0], model=run, device=where).nearest[0].path for where in (device, "cpu")]
    expect("similar", nearest[0] == nearest[1])
    heats = [cnncli.explain(images[0], model=model).heat for model in (here, on_cpu)]
    expect("explain", np.allclose(*heats, atol=0.05))
    expect("module() is on the CPU", here.module()(torch.rand(2, 3, 32, 32)).is_cpu)
    student = train(work, settings, device, teacher=run)
    expect_learning("distillation", student)
    comparison = cnncli.compare(run, student, folder / "test", device=device)
    expect("compare", comparison.a.scores.accuracy == run.result["test"]["accuracy"])
    tensors = torch.rand(40, 3, 16, 16, device=device) / 2, torch.arange(40, device=device) % 2
    tensors[0][1::2] += 0.5
    expect_learning("tensors on the device as data", train(work, settings | {"data": {"path": tensors}}, device))


def check_automatic(work: Path, device: str) -> None:
    """`cnn train FOLDER` and `cnn check`, which need their backbones' published weights."""
    folder, images = colours(work)
    try:
        run = train(work, folder, device)
    except cnncli.UserError as error:
        if "download" not in str(error).lower():
            raise
        print("SKIPPED the automatic choice:", str(error).splitlines()[0], flush=True)
        return
    expect(f"automatic choice: {run.result['test']['accuracy']:.0%}", run.result["test"]["accuracy"] > 0.8)
    expect_same_answers("automatic choice", run, images, device)
    checkup = cnncli.check(folder, device=device)
    expect("check looks for wrong labels", not any("not checked" in note for note in checkup.notes))


CHECKS = {
    "training": check_training,
    "layers": check_layers,
    "backbones": check_backbones,
    "tools": check_tools,
    "automatic": check_automatic,
}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, mps, or cpu to try the script itself")
    parser.add_argument("--only", nargs="+", choices=[*CHECKS, "timing"], default=[*CHECKS, "timing"])
    parser.add_argument("--data", type=Path, help="a folder of 32x32 images with train/ and test/")
    parser.add_argument("--images", type=int, default=60_000, help="how many to generate without --data")
    arguments = parser.parse_args()
    try:
        device = choose_device(arguments.device)
    except cnncli.UserError as error:
        sys.exit(str(error))
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device}, torch {torch.__version__}")

    def timing(work: Path, device: str) -> None:
        time_workload(work, arguments.data or generate(work / "data", arguments.images), device)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["CNN_CACHE_DIR"] = str(Path(folder, "cache"))
        for name in arguments.only:
            try:
                CHECKS.get(name, timing)(Path(folder), str(device))
            except Exception:  # the other checks may still have something to say
                traceback.print_exc()
                expect(f"{name} ran to its end", False)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
