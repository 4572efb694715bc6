"""Generated scenes, and the benchmarks' ways to make relatives of them."""

import re
import runpy
from pathlib import Path

import numpy as np
from helpers import ROOT, save
from PIL import Image

_SETS = runpy.run_path(str(ROOT / "scripts/benchmarks/related_sets.py"))
KINDS, pair_recall = _SETS["KINDS"], _SETS["pair_recall"]


def scene(seed, side=64):
    """Clouds with detail at every scale, as photos have."""
    rng = np.random.default_rng([seed, 13])
    layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((side, side)) for n in (3, 6, 12, 24)]
    return Image.fromarray((np.mean(layers, axis=0) * 1.8 - 102).clip(0, 255).astype(np.uint8))


def relatives(kind, seed, count):
    return list(KINDS[kind](scene(seed), count, np.random.default_rng(seed)))


def shots(root, scenes, count=3, kind="exposed"):
    """`count` related files of each scene, whose names do not suggest it to the reader. The labels mean nothing."""
    for seed in scenes:
        for number, image in enumerate(relatives(kind, seed, count)):
            save(image, Path(root, "ab"[seed % 2], f"{'vwxyz'[number]}{seed}q.png"))
    return Path(root)


def scene_of(path):
    return int(re.search(r"\d+", Path(path).stem)[0])
