"""TensorBoard events. Training and validation write the same tags to two folders, and so share charts."""

import io
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from cnncli.runs.folder import Run


class Board:
    """Writes as it is called, with no thread of its own, so that a full disk is an error like any other."""

    def __init__(self, run: Run, afresh: bool = False) -> None:
        """A resumed run starts `afresh` and replays its history, so that the curves hold each epoch once."""
        self.folder, self.name = run.path / "tensorboard", f"events.out.tfevents.{time.time_ns()}"
        if afresh:
            shutil.rmtree(self.folder, ignore_errors=True)

    def epoch(self, line: Mapping[str, Any]) -> None:
        for key, value in line.items():
            split, _, measure = key.partition("_")
            if split not in ("train", "val"):
                split, measure = "train", {"lr": "learning_rate", "images_per_second": key}.get(key, "")
            if measure and value is not None:
                self._write(split, summary.scalar(measure, value), line["epoch"])

    def config(self, text: str) -> None:
        self._write("train", summary.text("config", "".join(f"    {line}\n" for line in text.splitlines())), 0)

    def picture(self, split: str, tag: str, png: bytes, epoch: int = 0) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png)
        self._write(split, Summary(value=[Summary.Value(tag=tag, image=image)]), epoch)

    def _write(self, split: str, content: Summary, epoch: int) -> None:
        _write_events(self.folder / split / self.name, content, step=epoch)


def write_hyperparameters(run: Run, settings: Mapping[str, Any], score: float) -> None:
    """A trial's row in TensorBoard's hyper-parameter view."""
    plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
    _, start, end = summary.hparams(plain, {"score": score})  # without the first, TensorBoard infers the columns
    _write_events(run.path / "events.out.tfevents.sweep", start, summary.scalar("score", score), end)


def _write_events(path: Path, *contents: Summary, step: int = 0) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        events = [] if file.tell() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
        events += [Event(wall_time=time.time(), step=step, summary=content) for content in contents]
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
