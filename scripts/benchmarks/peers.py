"""cnn beside plain PyTorch, Keras and timm, in turn, from a cold image cache. Prints the docs' first table."""

import argparse
import csv
import shutil
import sys
from pathlib import Path
from statistics import median

from measure import CONFIGS, HERE, describe_machine, epochs, scratch, show, timed, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cats-dogs", type=Path, help="the folder with training_set/ and test_set/")
parser.add_argument("--keras", type=Path, help="the Python of an environment with Keras and TensorFlow")
parser.add_argument("--flowers", type=Path, help="the folder with train/ and val/")
parser.add_argument("--timm", type=Path, help="train.py from timm's repository")
parser.add_argument("--only", nargs="+", choices=["epoch", "scratch", "transfer"])
parser.add_argument("--fp32", action="store_true", help="no bf16 for anyone, as on most laptops")
parser.add_argument("--rounds", type=int, default=3, help="of the epoch comparison; the others run once")
parser.add_argument("--quick", action="store_true", help="a tenth of the images, one round, and no race to 80%%")
arguments = parser.parse_args()


def row(work: str, peer: str, theirs: float, ours: float, their_score: str = "", our_score: str = "") -> None:
    show(work, peer, f"{theirs:.1f} s{their_score}", f"{ours:.1f} s{our_score}", f"{theirs / ours:.1f}×")


def ours(source: Path, *settings: str):
    with scratch() as work:
        precision = ["train.precision=fp32"] if arguments.fp32 else []
        return train(source, work / "run", "--device=cpu", *precision, *settings), epochs(work / "run")


def on_test(run) -> str:
    return f", {run.json['test'].get('including_seen', run.json['test'])['accuracy']:.1%}"


def keras(data: Path, *options: object):
    return timed(arguments.keras, HERE / "keras_train.py", data / "training_set", data / "test_set", *options)


def steady_epoch(data: Path) -> None:
    """8,000 images trained on and 2,000 scored. The first epoch is the warm-up."""
    folders = data / "training_set", data / "test_set"
    rounds = []
    for _ in range(1 if arguments.quick else arguments.rounds):
        runs = {"plain PyTorch": timed(sys.executable, HERE / "plain_train.py", *folders, 2)}
        runs |= {f"Keras, {policy}": keras(data, 2, policy) for policy in policies}
        _, lines = ours(
            CONFIGS / "cats_dogs.yaml", f"data.path={folders[0]}", f"data.val={folders[1]}", "train.epochs=2"
        )
        rounds.append({peer: run.json["seconds"][-1] for peer, run in runs.items()} | {"cnn": lines[-1]["seconds"]})
    medians = {name: median(times[name] for times in rounds) for name in rounds[0]}
    for peer in runs:
        row("Classic net, steady epoch", peer, medians[peer], medians["cnn"])


def from_scratch(data: Path) -> None:
    """Keras stops at its first epoch with 80% on the test photos. For cnn they choose nothing."""
    policy, peer = min(
        ((policy, keras(data, 30, policy, 0.8)) for policy in policies), key=lambda pair: pair[1].seconds
    )
    score = f", {peer.json['accuracies'][-1]:.1%}"
    for name, settings in (("2 epochs", ["train.epochs=2"]), ("as shipped", [])):
        run, _ = ours(CONFIGS / "cats_dogs_fast.yaml", f"data.path={data}", *settings)
        row(
            f"From scratch, `cats_dogs_fast.yaml`, {name}",
            f"Keras, {policy}",
            peer.seconds,
            run.seconds,
            score,
            on_test(run),
        )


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


def tenth_of(data: Path, copy: Path) -> Path:
    for photo in sorted(data.rglob("*.jpg"))[::10]:
        (place := copy / photo.parent.relative_to(data)).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, place)
    return copy


parts = {
    "epoch": (steady_epoch, arguments.cats_dogs),
    "scratch": (from_scratch, arguments.keras and not arguments.quick and arguments.cats_dogs),
    "transfer": (transfer, arguments.timm and arguments.flowers),
}
chosen = [(part, data) for name, (part, data) in parts.items() if data and name in (arguments.only or parts)]
if not chosen:
    parser.error("give --cats-dogs (with --keras, if you have it), or --flowers with --timm")
uses_bf16 = describe_machine() and not arguments.fp32
policies = ["float32", *(["mixed_bfloat16"] if uses_bf16 else [])] if arguments.keras else []
show("Work", "Peer", "Peer's time", "cnn's time", "Ratio")
show(*["---"] * 5)
for part, data in chosen:
    with scratch() as folder:
        part(tenth_of(data, folder) if arguments.quick else data.resolve())
