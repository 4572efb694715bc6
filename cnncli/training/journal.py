"""Judging each epoch, and keeping the run's folder up to date."""

import json
import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cnncli.config.schema import Train
from cnncli.nn.objective import Objective
from cnncli.nn.store import save_model
from cnncli.runs.board import Board
from cnncli.runs.folder import Run
from cnncli.runtime.card import Card
from cnncli.runtime.errors import CnnError
from cnncli.scoring.metrics import score
from cnncli.support import files
from cnncli.support.progress import log
from cnncli.training.checkpoint import Checkpoint
from cnncli.training.schedule import Clock, Position

SAVE_EVERY_SECONDS = 60.0


class Journal:
    """Every process keeps the same position, but only the leader has a `run` to write to."""

    def __init__(self, run: Run | None, card: Card, settings: Train, position: Position, clock: Clock) -> None:
        self.run, self.card, self.settings, self.position, self.clock = run, card, settings, position, clock
        self.objective = Objective(len(card.classes), card.multi_label)
        self.best_logits: Tensor | None = None  # on the validation images, when they are in full precision
        self.saved_at = time.monotonic()
        self.board = Board(run) if run else None
        self._publish(position.history)

    @property
    def is_save_due(self) -> bool:
        return time.monotonic() - self.saved_at > SAVE_EVERY_SECONDS

    def judge(
        self,
        model: nn.Module,
        training: dict[str, float],
        logits: Tensor | None,
        labels: np.ndarray,
        temperature: float | None = None,
    ) -> None:
        """Add an epoch to the history, and save the model if it is the best. Without validation, the last is."""
        position = self.position
        line: dict[str, Any] = {"epoch": position.epoch, **training, "val_loss": None, "val_accuracy": None}
        merit = [float(position.epoch)]
        if logits is not None:
            self.require_finite(float(logits.sum()))
            line |= self._figures(logits, labels)
            balanced = line["val_map" if self.card.multi_label else "val_balanced_accuracy"]
            by = {"balanced": balanced, "accuracy": line["val_accuracy"], "loss": -line["val_loss"]}
            # Ties are common on few images. The raw loss would break them in favour of mere confidence.
            merit = [by[self.settings.best_by], -self.objective.calibrated_loss(logits, labels)]
        position.history.append(line)
        position.waited += 1
        if position.best is None or merit > position.best:
            position.best, position.best_epoch, position.waited = merit, position.epoch, 0
            self.best_logits = logits if position.epoch == 0 or self.settings.precision == "fp32" else None
            if self.run:
                self._require_finite_weights(model.state_dict())
                fitted = temperature or (1.0 if logits is None else self.objective.fit_temperature(logits, labels))
                save_model(self.run.model_file, model, replace(self.card, temperature=fitted))
        log.info(self._sentence(line))

    def save(self, state: dict[str, Tensor], ends_epoch: bool = False) -> None:
        self.position.seconds = self.clock.spent
        if self.run:
            self._require_finite_weights(state)
            Checkpoint(self.card, self.position, state).save(self.run)
        if ends_epoch:
            self._publish(self.position.history[-1:])
        self.saved_at = time.monotonic()

    def require_finite(self, value: float) -> None:
        if math.isfinite(value):
            return
        kept = f" The best model so far is intact in {self.run}." if self.position.best and self.run else ""
        raise CnnError(
            f"Training diverged: the loss is not finite (step {self.position.step:,}). Lower train.lr from "
            f"{self.settings.lr}, set train.clip, or use train.precision fp32.{kept}"
        )

    def _require_finite_weights(self, state: dict[str, Tensor]) -> None:
        self.require_finite(sum(float(tensor.sum()) for tensor in state.values()))

    def _figures(self, logits: Tensor, labels: np.ndarray) -> dict[str, float]:
        scores = score(self.objective.probabilities(logits).numpy(), labels, self.card.classes)
        parts = zip(logits.split(4096), np.split(labels, range(4096, len(labels), 4096)), strict=True)
        losses = [self.objective.loss(part, self.objective.targets(truth)) * len(truth) for part, truth in parts]
        figures = {"val_loss": float(torch.stack(losses).sum()) / len(labels), "val_accuracy": scores.accuracy}
        return figures | (
            {"val_balanced_accuracy": scores.balanced_accuracy} if scores.map is None else {"val_map": scores.map}
        )

    def _publish(self, new_lines: list[dict[str, Any]]) -> None:
        if self.run and self.board:
            files.write(self.run.metrics_file, "".join(json.dumps(line) + "\n" for line in self.position.history))
            for line in new_lines:
                self.board.epoch(line)

    def _sentence(self, line: dict[str, Any]) -> str:
        name = f"Epoch {line['epoch']}" + ("" if self.settings.time else f"/{self.settings.epochs}")
        parts = [name if line["epoch"] else "Head", f"loss {line['train_loss']:.3f}"]
        if line["val_loss"] is not None:
            figure = f"mAP {line['val_map']:.3f}" if "val_map" in line else f"accuracy {line['val_accuracy']:.1%}"
            parts += [f"val loss {line['val_loss']:.3f}", f"val {figure}"]
        if "images_per_second" in line:
            parts.append(f"{line['images_per_second']:,.0f} img/s")
        is_best = line["val_loss"] is not None and not self.position.waited
        return "  ".join([*parts, f"{line['seconds']:.1f} s", *(["best"] if is_best else [])])
