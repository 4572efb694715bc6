"""What the benchmarks share: timing whole processes, and naming the machine."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from PIL import Image

HERE = Path(__file__).resolve().parent
CONFIGS = HERE.parents[1] / "configs"
CNN = [sys.executable, "-m", "cnncli"]


@dataclass(frozen=True)
class Timed:
    seconds: float
    output: str
    memory: list[tuple[float, int]]  # the time, and the bytes that the process itself held (files' pages aside)

    @property
    def json(self) -> dict:
        return json.loads(self.output.splitlines()[-1])


def timed(
    *command: object,
    cache: Path | None = None,
    watch_memory: bool = False,
    allow: int = 0,
    checkout: Path | None = None,
) -> Timed:
    """Run a command to its end. Without `cache`, it starts from an empty image cache. With `checkout`, it runs in that
    folder, and so takes the cnn that is there.
    """
    with scratch() as cold, (cold / "out").open("w+") as output, (cold / "err").open("w+") as errors:
        environment = os.environ | {"CNN_CACHE_DIR": str(cache or cold), "WANDB_MODE": "disabled"}
        started, memory = time.perf_counter(), []
        process = subprocess.Popen(
            [str(word) for word in command], stdout=output, stderr=errors, env=environment, cwd=checkout
        )
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                held = psutil.Process(process.pid).memory_info()
                memory.append((time.time(), held.rss - getattr(held, "shared", 0)))
            time.sleep(0.1)
        status = process.wait()
        seconds = time.perf_counter() - started
        if status not in (0, allow):
            sys.exit(f"{command} failed:\n{(cold / 'err').read_text()[-3000:]}")
        return Timed(seconds, (cold / "out").read_text(), memory)


def train(source: object, out: Path, *settings: str, **options) -> Timed:
    flags = [word for setting in settings for word in ([setting] if setting[0] == "-" else ["--set", setting])]
    return timed(*CNN, "train", source, "--out", out, "--format", "json", *flags, **options)


def epochs(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def large_photo(photos: list[Path], number: int) -> Image.Image:
    """12 megapixels. It is a mosaic, so that it has as much detail in each pixel as a real photo."""
    large = Image.new("RGB", (4000, 3000))
    for tile in range(64):
        photo = Image.open(photos[(64 * number + tile) % len(photos)]).resize((500, 375))
        large.paste(photo, (tile % 8 * 500, tile // 8 * 375))
    return large


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def describe_machine() -> bool:
    """Print it, and return whether it has native bf16."""
    probe = "from cnncli.nn.device import *; print(torch.__version__, choose_precision('auto', torch.device('cpu')))"
    version, precision = timed(sys.executable, "-c", probe).output.split()
    bf16 = "native bf16" if precision == "bf16" else "no native bf16"
    show(f"{platform.platform(terse=True)}, {platform.machine()}, {os.cpu_count()} cores, {bf16}, torch {version}\n")
    return precision == "bf16"


def show(*cells: object) -> None:
    """A line of text, or with several cells a row of a Markdown table."""
    print(cells[0] if len(cells) == 1 else f"| {' | '.join(map(str, cells))} |", flush=True)
