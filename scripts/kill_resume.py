"""Kill training at random moments, resume it, and check that it ends on the weights of an unbroken run.

Each kill gets a run of its own, with the optimizers in turn. Where the system can fork, a process that has
imported torch is forked for each attempt, so that the moments fall within the work and not within the imports.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

OPTIMIZERS = ("adamw", "adam", "sgd", "muon")


def attempt(work: Path, name: str, optimizer: str) -> None:
    import cnncli
    from cnncli.training import trainer

    os.environ["CNN_CACHE_DIR"] = str(work / f"{name}-cache")
    trainer.SAVE_EVERY_SECONDS = 0.05  # so that kills also hit saves, and resumes start within epochs
    layers = [{"conv": {"filters": 8, "batchnorm": True}}, "pool", {"conv": 16}, "flatten", {"dropout": 0.2}]
    config = {
        "data": {"path": work / "data", "size": 24},
        "augment": {"flip": "both", "rotate": 20, "brightness": 0.2, "mixup": 0.2},
        "model": layers,
        "train": {"epochs": 4, "batch_size": 16, "optimizer": optimizer, "ema": 0.9},
    }
    cnncli.train(config, resume=work / name, device="cpu", quiet=True)


def outcome(run: Path) -> tuple:
    from safetensors.numpy import load_file

    from cnncli import Run

    files = [load_file(run / name) for name in ("checkpoint.safetensors", "model.safetensors")]
    epochs = [(line["epoch"], line["val_loss"]) for line in Run(run).history]
    return [{name: array.tobytes() for name, array in file.items()} for file in files], epochs


def stage(run: Path) -> str:
    if list(run.glob("*-partial")):
        return "during a save"
    reached = {
        "result.json": "after the end",
        "checkpoint.safetensors": "after a checkpoint",
        "split.csv": "before one",
    }
    return next((words for name, words in reached.items() if (run / name).exists()), "while the cache was built")


def main(kills: int, seed: int) -> int:
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    if os.name != "nt":
        context.set_forkserver_preload(
            ["cnncli.training.session", "cnncli.training.finish", "cnncli.api.train", "torch._dynamo"]
        )
    rng, stages, failures = random.Random(seed), Counter(), 0

    def run(name: str, optimizer: str, kill_after: float | None = None) -> float:
        process = context.Process(target=attempt, args=(work, name, optimizer))
        process.start()
        started = time.monotonic()
        process.join(kill_after)
        process.kill()
        process.join()
        if kill_after is None and process.exitcode:
            sys.exit(f"{name} failed.")
        return time.monotonic() - started

    with tempfile.TemporaryDirectory() as folder:
        work, pixels = Path(folder), np.random.default_rng(0)
        for number in range(600):
            (place := work / "data" / str(number % 3)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.integers(0, 200, (64, 64, 3), np.uint8) + 10 * (number % 3)).save(
                place / f"{number}.png"
            )
        seconds = min(run(optimizer, optimizer) for optimizer in OPTIMIZERS)
        for number in range(kills):
            name, optimizer = f"killed-{number}", OPTIMIZERS[number % len(OPTIMIZERS)]
            run(name, optimizer, kill_after=rng.uniform(0, seconds))
            stages[stage(work / name)] += 1
            run(name, optimizer)
            failures += outcome(work / name) != outcome(work / optimizer)
    print(f"{kills - failures} of {kills} killed runs ended on identical weights. Kills: {dict(stages)}")
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(main(**vars(parser.parse_args())))
