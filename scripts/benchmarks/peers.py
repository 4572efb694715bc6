"""cnn beside plain PyTorch, Keras and timm, in turn, from a cold image cache. Prints a Markdown table."""

import argparse
import csv
import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from measure import CONFIGS, HERE, describe_machine, epochs, scratch, show, timed, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cats-dogs", type=Path, help="the folder with training_set/ and test_set/")
parser.add_argument("--keras", type=Path, help="the Python of an environment with Keras and TensorFlow")
parser.add_argument("--flowers", type=Path, help="the folder with train/ and val/")
parser.add_argument("--timm", type=Path, help="train.py from timm's repository")
parser.add_argument("--before", type=Path, help="a checkout of an earlier cnn, to time beside this one")
parser.add_argument("--only", nargs="+", choices=["epoch", "stacks", "scratch", "transfer", "defaults"])
parser.add_argument("--rounds", type=int, default=3, help="in which product and peers take turns")
parser.add_argument("--fp32", action="store_true", help="no bf16 for anyone, as on most laptops")
parser.add_argument("--seeds", type=int, default=5, help="of the race to 80%%")
parser.add_argument("--quick", action="store_true", help="a tenth of the images, and no race to 80%%")
arguments = parser.parse_args()


class Stack(NamedTuple):
    """Blocks of convolution, ReLU, max pooling and perhaps batch norm; then flatten and dense 128."""

    size: int = 64
    filters: tuple[int, ...] = (32, 64, 128)
    kernel: int = 3
    padding: str = "valid"
    pool: int = 2
    has_norm: bool = False

    def settings(self) -> list[str]:
        convs = [{"conv": {"filters": n, "kernel": self.kernel, "padding": self.padding}} for n in self.filters]
        after = [{"pool": {"size": self.pool}}, *["batchnorm"] * self.has_norm]
        model = [*(layer for conv in convs for layer in (conv, *after)), "flatten", {"dense": 128}]
        return [f"data.size={self.size}", f"model={json.dumps(model)}"]


EPOCHS, PEERS_EPOCHS = 4, 2  # the first is a warm-up
OTHER_STACKS = {
    "32 px, padded": Stack(32, padding="same"),
    "96 px, 16 and 32 filters of 5×5, pooling by 3": Stack(96, (16, 32), 5, pool=3),
    "48 px, 24, 48 and 96 filters, batch norm": Stack(48, (24, 48, 96), padding="same", has_norm=True),
}


def row(work: str, peer: str, theirs: float, ours: float, their_score: str = "", our_score: str = "") -> None:
    show(work, peer, f"{theirs:.1f} s{their_score}", f"{ours:.1f} s{our_score}", f"{theirs / ours:.1f}×")


def ours(source: Path, *settings: str, **options):
    with scratch() as work:
        precision = ["train.precision=fp32"] if arguments.fp32 else []
        return train(source, work / "run", "--device=cpu", *precision, *settings, **options), epochs(work / "run")


def on_test(run) -> str:
    return f", {run.json['test'].get('including_seen', run.json['test'])['accuracy']:.1%}"


def keras(data: Path, stack: Stack, *options: object):
    folders = data / "training_set", data / "test_set"
    return timed(arguments.keras, HERE / "keras_train.py", *folders, json.dumps(stack), *options)


def our_epoch(data: Path, stack: Stack, policy: str, checkout: Path | None = None) -> float:
    """8,000 images trained on and 2,000 scored."""
    places = f"data.path={data / 'training_set'}", f"data.val={data / 'test_set'}"
    settings = f"train.epochs={EPOCHS}", f"train.precision={'fp32' if policy == 'float32' else 'bf16'}"
    options = {"cache": folder / "cache", "checkout": checkout}  # the decoding is not timed
    _, lines = ours(CONFIGS / "cats_dogs.yaml", *places, *stack.settings(), *settings, **options)
    return mean(line["seconds"] for line in lines[1:])


def in_turn(timers: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    rounds = [[timer() for timer in timers.values()] for _ in range(arguments.rounds)]
    return dict(zip(timers, map(list, zip(*rounds, strict=True)), strict=True))


def spread_row(work: str, peer: str, theirs: list[float], own: list[float]) -> None:
    cells = (f"{median(times):.1f} s ({min(times):.1f} to {max(times):.1f})" for times in (theirs, own))
    show(work, peer, *cells, f"{median(theirs) / median(own):.1f}×")


def steady_epoch(data: Path, name: str, stack: Stack, policy: str, with_plain: bool = False) -> None:
    timers = {"cnn": lambda: our_epoch(data, stack, policy)}
    if arguments.keras:
        timers["Keras"] = lambda: keras(data, stack, PEERS_EPOCHS, policy).json["seconds"][-1]
    if arguments.before:
        timers["the earlier cnn"] = lambda: our_epoch(data, stack, policy, arguments.before)
    if with_plain:
        command = sys.executable, HERE / "plain_train.py", data / "training_set", data / "test_set", PEERS_EPOCHS
        timers["plain PyTorch"] = lambda: timed(*command).json["seconds"][-1]
    own = (times := in_turn(timers)).pop("cnn")
    for peer, theirs in times.items():
        spread_row(f"{name}, {policy}", peer, theirs, own)


def classic_net(data: Path) -> None:
    for policy in policies:
        steady_epoch(data, "Classic net's epoch", Stack(), policy, with_plain=policy == "float32")


def other_stacks(data: Path) -> None:
    for name, stack in OTHER_STACKS.items():
        steady_epoch(data, name, stack, policies[-1])


def from_scratch(data: Path) -> None:
    """Keras stops at its first epoch with 80% on the test photos. For cnn they choose nothing."""
    theirs, own = [], {1: [], 2: []}
    for seed in range(arguments.seeds):
        theirs.append(keras(data, Stack(), 30, policies[-1], 0.8, seed).seconds)
        for count, runs in own.items():
            settings = f"data.path={data}", f"train.epochs={count}", f"train.seed={seed}"
            runs.append(ours(CONFIGS / "cats_dogs_fast.yaml", *settings)[0])
    for count, runs in own.items():
        work = f"`cats_dogs_fast.yaml`, epochs: {count}{''.join(map(on_test, runs))}"
        spread_row(work, f"Keras to 80%, {policies[-1]}", theirs, [run.seconds for run in runs])


def transfer(data: Path) -> None:
    """The peer's validation images are our test split, so they choose nothing."""
    with scratch() as work:
        peer = timed(
            *(sys.executable, arguments.timm, "--data-dir", data, "--val-split", "val", "--device", "cpu"),
            *("--model", "resnet18.a1_in1k", "--pretrained", "--num-classes", len(list((data / "train").iterdir()))),
            *("--channels-last", "--opt", "adamw", "--lr", "1e-3", "--batch-size", 32, "--epochs", 2),
            *("--warmup-epochs", 0, "--workers", 2, "--no-prefetcher", "--output", work, "--experiment", "peer"),
            *(("--amp", "--amp-dtype", "bfloat16") if uses_bf16 else ()),
        )
        with (work / "peer" / "summary.csv").open() as file:
            score = f", {float([*csv.DictReader(file)][-1]['eval_top1']):.1f}%"
    short, half = f"{peer.seconds / 6.5:.0f}s", f"{peer.seconds * 0.45:.0f}s"
    resnet = "model.0.pretrained=resnet18", "data.size=224", "train.finetune=partial"
    for name, settings in (
        (f"`--time {short}`", [f"--time={short}"]),
        ("defaults", []),
        (f"ResNet-18, `--time {half}`", [*resnet, f"--time={half}"]),
    ):
        run, _ = ours(data / "train", f"data.test={data / 'val'}", *settings)
        row(f"Flowers, {name}", "timm, ResNet-18", peer.seconds, run.seconds, score, on_test(run))


def defaults(data: Path) -> None:
    """`cnn train DATA`, beside the earlier cnn."""
    scores = {}

    def seconds(checkout: Path | None) -> float:
        run, _ = ours(data / "train", f"data.test={data / 'val'}", checkout=checkout)
        scores[checkout] = on_test(run)
        return run.seconds

    times = in_turn({"own": lambda: seconds(None), "theirs": lambda: seconds(arguments.before)})
    spread_row(f"Flowers, defaults{scores[None]}", f"the earlier cnn{scores[arguments.before]}", **times)


def tenth_of(data: Path, copy: Path) -> Path:
    for photo in sorted(data.rglob("*.jpg"))[::10]:
        (place := copy / photo.parent.relative_to(data)).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, place)
    return copy


parts = {
    "epoch": (classic_net, arguments.cats_dogs),
    "stacks": (other_stacks, arguments.keras and arguments.cats_dogs),
    "scratch": (from_scratch, arguments.keras and not arguments.quick and arguments.cats_dogs),
    "transfer": (transfer, arguments.timm and arguments.flowers),
    "defaults": (defaults, arguments.before and arguments.flowers),
}
chosen = [(part, data) for name, (part, data) in parts.items() if data and name in (arguments.only or parts)]
if not chosen:
    parser.error("give --cats-dogs (with --keras, if you have it), or --flowers with --timm")
uses_bf16 = describe_machine() and not arguments.fp32
policies = ["float32", *(["mixed_bfloat16"] if uses_bf16 else [])]
show("Work", "Peer", "Peer's time", "cnn's time", "Ratio")
show(*["---"] * 5)
for part, data in chosen:
    with scratch() as folder:
        part(tenth_of(data, folder / "data") if arguments.quick else data.resolve())
