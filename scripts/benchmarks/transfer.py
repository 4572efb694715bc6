"""Transfer learning on the flowers, beside timm's own training script. Whole processes, from a cold image cache."""

import argparse
import csv
import sys
from pathlib import Path

from measure import describe_machine, scratch, show, timed, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with train/ and val/")
parser.add_argument("timm_script", type=Path, help="train.py from timm's repository")
parser.add_argument("--bf16", action="store_true", help="give the peer bf16; do so if the CPU has it natively")
arguments = parser.parse_args()
data = arguments.data.resolve()

describe_machine()
with scratch() as work:
    peer = timed(
        *(sys.executable, arguments.timm_script, "--data-dir", data, "--val-split", "val", "--device", "cpu"),
        *("--model", "resnet18.a1_in1k", "--pretrained", "--num-classes", len(list((data / "train").iterdir()))),
        *("--channels-last", "--opt", "adamw", "--lr", "1e-3", "--batch-size", 32, "--epochs", 2, "--warmup-epochs", 0),
        *("--workers", 2, "--no-prefetcher", "--output", work, "--experiment", "peer"),
        *(("--amp", "--amp-dtype", "bfloat16") if arguments.bf16 else ()),
    )
    with (work / "peer" / "summary.csv").open() as file:
        accuracy = float([*csv.DictReader(file)][-1]["eval_top1"]) / 100
    show("Run", "Whole process", "Share of the peer's time", "Accuracy")
    show("timm train.py, ResNet-18, 2 epochs", f"{peer.seconds:.0f} s", "1", f"{accuracy:.1%}")

    resnet = "model.0.pretrained=resnet18", "data.size=224", "train.finetune=partial"
    runs = {
        f"--time {peer.seconds / 7:.0f}s": [f"--time={peer.seconds / 7:.0f}s"],
        "defaults": [],
        f"ResNet-18, --time {peer.seconds * 0.45:.0f}s": [*resnet, f"--time={peer.seconds * 0.45:.0f}s"],
    }
    for number, (name, settings) in enumerate(runs.items()):
        # The peer's validation images are our test split, so they choose nothing.
        run = train(data / "train", work / str(number), f"data.test={data / 'val'}", "--device=cpu", *settings)
        scores = run.json["test"].get("including_seen", run.json["test"])
        show(f"cnn, {name}", f"{run.seconds:.0f} s", f"{run.seconds / peer.seconds:.2f}", f"{scores['accuracy']:.1%}")
