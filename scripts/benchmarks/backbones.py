"""The backbones that `cnn train DATA` chooses from, frozen, on samples of several data sets."""

import argparse
import csv
import random
import time
from pathlib import Path

from measure import describe_machine, scratch, show

import cnncli
from cnncli.config.data import Data
from cnncli.data.sources import scan
from cnncli.training.auto import PRESETS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", help="folders or tables; add :N to take N images (by default 500)")
arguments = parser.parse_args()

describe_machine()
with scratch() as work:
    tables = []
    for number, (path, _, count) in enumerate(text.partition(":") for text in arguments.data):
        samples = scan(Data(path=str(Path(path).resolve()) if Path(path).exists() else path)).samples
        tables.append(work / f"{number}.csv")
        with tables[-1].open("w", newline="", encoding="utf-8") as file:
            chosen = random.Random(0).sample(samples, int(count or 500))
            csv.writer(file).writerows([("file", "labels"), *((s.path, ";".join(s.labels)) for s in chosen)])
    show("Backbone", "Size", "Seconds", *(Path(text).name for text in arguments.data))
    for name, size, _ in PRESETS:
        started, scores = time.perf_counter(), []
        for table in tables:
            config = {"data": {"path": table, "size": size, "val": 0}, "model": [{"pretrained": name}]}
            out = work / f"{name}-{size}-{table.stem}"
            found = cnncli.train(config, overrides={"train.finetune": "frozen"}, out=out, quiet=True).result
            scores.append(f"{found['out_of_fold'].get('map', found['out_of_fold']['accuracy']):.1%}")
        show(name, size, f"{time.perf_counter() - started:.0f}", *scores)
