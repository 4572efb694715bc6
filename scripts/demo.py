"""Train configs/digits.yaml and predict a held-out image. Sets up its own environment, and downloads no data."""

import csv

from environment import ROOT, prepare, run

python = prepare()
run(python, "-m", "cnncli", "train", "configs/digits.yaml")

newest = max(ROOT.glob("runs/digits*/result.json"), key=lambda path: path.stat().st_mtime).parent
with (newest / "split.csv").open(encoding="utf-8", newline="") as file:
    image = next(row for row in csv.DictReader(file) if row["split"] == "test")
print(f"\nPredicting a held-out {image['label']}:", flush=True)
run(python, "-m", "cnncli", "predict", image["path"], "--top", "3", "--model", newest)
