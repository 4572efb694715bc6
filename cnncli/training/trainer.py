"""The training loop: steps, epochs, the choice of the best epoch, and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cnncli.nn.losses import loss_for
from cnncli.nn.network import Network
from cnncli.nn.store import save_model
from cnncli.runtime.errors import CnnError, UserError
from cnncli.scoring.metrics import epoch_figures
from cnncli.support.progress import Progress, log
from cnncli.support.text import counted
from cnncli.training import interrupts
from cnncli.training.batches import Batch, BatchLoader
from cnncli.training.checkpoint import Checkpoint
from cnncli.training.learner import Learner
from cnncli.training.plan import RunPlan
from cnncli.training.schedule import READ_EVERY_STEPS, Clock, learning_rate
from cnncli.training.state import BestEpoch, EpochRecord, EpochTotals, OnEpoch, TrainState
from cnncli.training.transfer import FittedHead
from cnncli.training.turns import taking_turns
from cnncli.training.writer import RunWriter

SAVE_EVERY_SECONDS = 60.0


def starting_state(plan: RunPlan, checkpoint: Checkpoint | None) -> TrainState:
    """A new run's state, or the checkpoint's. If the epochs or the time have changed, the schedule starts again."""
    train = plan.config.train
    fresh = TrainState(planned_epochs=plan.epochs, planned_seconds=train.time)
    state = checkpoint.state if checkpoint else fresh
    if (state.planned_epochs, state.planned_seconds) != (plan.epochs, train.time):
        if not (plan.epochs or state.epoch):
            raise UserError("This run fits only a head, so it cannot use more time. Give `cnn train DATA` the budget.")
        if plan.epochs <= state.epoch:
            raise UserError(f"The run has done {counted(state.epoch, 'epoch')}. To go on, set train.epochs above that.")
        reset = {"planned_epochs", "planned_seconds", "progress", "stopped_early", "epochs_since_best", "seconds"}
        spent = {"earlier_seconds": state.earlier_seconds + state.seconds}
        state = state.model_copy(update=fresh.model_dump(include=reset) | spent)
    return state.model_copy(update={"micro_batches": max(state.micro_batches, train.accumulate)})


class Trainer:
    """Takes a network through a plan. Nothing else changes its `state`, and every process keeps the same one."""

    def __init__(
        self,
        plan: RunPlan,
        network: Network,
        loader: BatchLoader,
        state: TrainState,
        clock: Clock,
        writer: RunWriter | None,
    ) -> None:
        self.plan, self.network, self.loader = plan, network, loader
        self.state, self.clock, self.writer = state, clock, writer
        self.group, self.val_loss = loader.group, loss_for(plan.card.task)  # without smoothing or weights
        self.val_targets = loader.dataset.targets[loader.dataset.rows["val"]]
        self.learner = Learner(plan, network, loader) if plan.epochs else None
        self.best_val_probabilities: np.ndarray | None = None  # kept if in full precision, which saves scoring again
        self.saved_at = time.monotonic()

    def state_dict(self) -> Checkpoint:
        of_learner = self.learner.state_dict() if self.learner else {}
        return Checkpoint(self.plan.card, self.state, {"model": self.network.state_dict(), **of_learner})

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self.state = starting_state(self.plan, checkpoint)
        self.network.load_state_dict(checkpoint.tensors["model"])
        if self.learner:
            self.learner.load_state_dict(checkpoint.tensors)

    def record_head(self, head: FittedHead) -> None:
        """Count the head that was fitted on the frozen backbone as epoch 0."""
        self.state.stopped_early = not head.leaves_time
        self._end_epoch(self.network, head.record, head.val_logits, head.temperature)

    def fit(self, on_epoch: OnEpoch | None = None) -> None:
        """Train until the schedule ends. On Ctrl-C or SIGTERM, save and raise KeyboardInterrupt."""
        with interrupts.deferred() as signals, taking_turns(self.group) as wait_for_turn:
            while self.learner and not self.state.is_done:
                if self.state.progress < 1:  # else it was stopped between its last step and the validation
                    self._train_epoch(self.learner, signals, wait_for_turn)
                self._validate(self.learner)
                if on_epoch and not signals:
                    on_epoch(self.state.history[-1], 1.0 if self.state.is_done else self.state.progress)
            if signals and self.group.size == 1:
                raise KeyboardInterrupt

    def _train_epoch(self, learner: Learner, signals: list[int], wait_for_turn: Callable[[], None]) -> None:
        state, clock, loader = self.state, self.clock, self.loader
        batches = loader.epoch(state.epoch)
        val_batches, test_batches = (len(loader.dataset.rows[s]) / self.plan.batch_size for s in ("val", "test"))
        done, step_started = sum(map(len, batches[: state.batch])), clock.spent
        with Progress(f"Epoch {state.epoch + 1}", sum(map(len, batches)), done, delay=0) as bar:
            for batch in loader.training(batches[state.batch :], state.epoch, state.step):
                wait_for_turn()
                planned = (self.plan.epochs - state.epoch) * len(batches) - state.batch
                affordable = clock.affordable(planned, len(batches), val_batches, test_batches)
                was_saved_lately = time.monotonic() - self.saved_at <= SAVE_EVERY_SECONDS
                # All processes must stop or save at the same step, so each follows the most cautious of them.
                steps_left, may_go_on, may_skip_saving = self.group.minimum(affordable, not signals, was_saved_lately)
                if not (may_go_on and may_skip_saving):
                    self._read_loss(learner)
                    self._save_checkpoint()
                if not may_go_on:
                    raise KeyboardInterrupt
                learner.compile_if_worthwhile(state.step, steps_left * clock.usual_step)
                self._step(learner, batch, steps_left)
                clock.steps.append(seconds := clock.spent - step_started)
                step_started, state.totals.seconds = step_started + seconds, state.totals.seconds + seconds
                bar.advance(batch.size, self._read_loss(learner) if state.batch % READ_EVERY_STEPS == 1 else None)
                if state.progress >= 1:
                    break

    def _step(self, learner: Learner, batch: Batch, steps_left: int) -> None:
        """One step. It advances the schedule by an even share of what is left, at the learning rate of its midpoint.

        So when a time budget changes `steps_left`, the decay still ends with the last step.
        """
        state, before = self.state, self.state.progress
        state.progress = 1.0 if steps_left <= 1 else before + (1 - before) / steps_left
        state.batch, state.step = state.batch + 1, state.step + 1
        lr = learning_rate(self.plan.config.train, self.plan.lr, (before + state.progress) / 2)
        while not learner.step(batch, lr, state.step, state.micro_batches):
            if len(batch.inputs) < 4 * state.micro_batches or self.group.size > 1:  # halves need two images each
                raise torch.OutOfMemoryError
            state.micro_batches *= 2
            log.warning(f"The GPU ran out of memory, so each step is now taken in {state.micro_batches} passes.")
        state.totals.images += batch.size
        state.totals.lr += lr

    def _read_loss(self, learner: Learner) -> str:
        """Move the sums that the devices hold into the epoch's totals, and return the mean loss as text."""
        totals = self.state.totals
        for loss, hits in self.group.gather(learner.take_sums()):
            totals.loss, totals.hits = totals.loss + loss, totals.hits + hits
        self._require_finite(totals.loss)
        return f"loss {totals.loss / max(1, totals.images):.3f}"

    def _validate(self, learner: Learner) -> None:
        state, totals, started = self.state, self.state.totals, self.clock.spent
        self._read_loss(learner)
        batch_size = max(1, self.plan.batch_size // (state.micro_batches * self.group.size))
        logits = learner.logits(self.loader.validation(batch_size)) if len(self.val_targets) else None
        record = EpochRecord(
            epoch=state.epoch + 1,
            train_loss=totals.loss / totals.images,
            train_accuracy=totals.hits / totals.images,
            lr=totals.lr / state.batch,
            images_per_second=totals.images / max(totals.seconds, 1e-6),
            seconds=totals.seconds + self.clock.spent - started,
        )
        state.epoch, state.batch, state.totals = record.epoch, 0, EpochTotals()
        self._end_epoch(learner.kept, record, logits)
        self.clock.between_epochs = self.clock.spent - started

    def _end_epoch(
        self, network: Network, record: EpochRecord, logits: Tensor | None, temperature: float | None = None
    ) -> None:
        """Add an epoch to the history, and save the model if it is the best. Without validation, the last one is."""
        state, train = self.state, self.plan.config.train
        candidate = BestEpoch(epoch=record.epoch, score=record.epoch, loss=0)
        if logits is not None:
            self._require_finite(float(logits.sum()))
            record = self._with_validation(record, logits)
            scores = {"balanced": record.val_score, "accuracy": record.val_accuracy, "loss": -(record.val_loss or 0)}
            candidate.score = scores[train.best_by] or 0
            candidate.loss = self.val_loss.calibrated(logits, self.val_targets)
        state.history.append(record)
        state.epochs_since_best += 1
        if state.best is None or (candidate.score, -candidate.loss) > (state.best.score, -state.best.loss):
            self._save_model(network, logits, temperature)
            state.best, state.epochs_since_best = candidate, 0
        log.info(record.describe(None if train.time else self.plan.epochs, is_best=not state.epochs_since_best))
        if state.best and state.epochs_since_best >= (train.patience or math.inf) and state.progress < 1:
            log.info(f"Stopping early: no better epoch since epoch {state.best.epoch}.")
            state.stopped_early = True
        self._save_checkpoint()
        if self.writer:
            self.writer.write_history(state.history)

    def _with_validation(self, record: EpochRecord, logits: Tensor) -> EpochRecord:
        loss, targets = self.val_loss, self.val_targets
        figures = epoch_figures(loss.probabilities(logits).numpy(), targets, loss.task)
        figures["loss"] = loss.mean(logits, targets)
        return record.model_copy(update={f"val_{name}": value for name, value in figures.items()})

    def _save_model(self, network: Network, logits: Tensor | None, temperature: float | None) -> None:
        if not self.writer:
            return
        self._require_finite(sum(float(tensor.sum()) for tensor in network.state_dict().values()))
        temperature = temperature or (
            1.0 if logits is None else self.val_loss.fit_temperature(logits, self.val_targets)
        )
        save_model(self.writer.run.model_file, network, replace(self.plan.card, temperature=temperature))
        self.best_val_probabilities = None
        if (
            logits is not None
            and self.group.device.type == "cpu"
            and (self.plan.precision == "fp32" or not self.state.epoch)
        ):
            self.best_val_probabilities = self.val_loss.probabilities(logits, temperature).numpy()

    def _save_checkpoint(self) -> None:
        self.state.seconds = self.clock.spent
        if self.writer:
            checkpoint = self.state_dict()
            self._require_finite(sum(float(t.sum()) for part in checkpoint.tensors.values() for t in part.values()))
            checkpoint.save(self.writer.run)
        self.saved_at = time.monotonic()

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            kept = f" The best model so far is intact in {self.writer.run}." if self.state.best and self.writer else ""
            raise CnnError(
                f"Training diverged: the loss is not finite (step {self.state.step:,}). Lower train.lr from "
                f"{self.plan.lr}, set train.clip, or use train.precision fp32.{kept}"
            )
