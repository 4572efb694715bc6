"""The training loop."""

import math
import time

from cnncli.support.progress import Progress, log
from cnncli.training import interrupts
from cnncli.training.batches import BatchLoader
from cnncli.training.journal import Journal
from cnncli.training.learner import Learner
from cnncli.training.role import OnEpoch
from cnncli.training.schedule import READ_EVERY_STEPS, learning_rate


def fit(learner: Learner, feed: BatchLoader, journal: Journal, on_epoch: OnEpoch | None = None) -> None:
    """Train until the schedule ends. On a signal, save and raise KeyboardInterrupt."""
    with interrupts.deferred() as signals:
        while not journal.position.is_done:
            if journal.position.fraction < 1:
                _train_epoch(learner, feed, journal, signals)
            _end_epoch(learner, feed, journal)
            if on_epoch and not signals:
                on_epoch(journal.position.history[-1], journal.position.fraction)
        if signals and learner.team.size == 1:
            raise KeyboardInterrupt


def _train_epoch(learner: Learner, feed: BatchLoader, journal: Journal, signals: list[int]) -> None:
    position, clock, settings = journal.position, journal.clock, learner.settings
    batches = feed.epoch(position.epoch)
    held_out = [len(feed.dataset.rows[split]) / feed.batch_size for split in ("val", "test")]
    done, ticked = sum(map(len, batches[: position.batch])), time.monotonic()
    with Progress(f"Epoch {position.epoch + 1}", sum(map(len, batches)), done, delay=0) as progress:
        for batch in feed.training(batches[position.batch :], position.epoch, position.step):
            planned = ((settings.epochs or 0) - position.epoch) * len(batches) - position.batch
            affordable = clock.affordable(planned, len(batches), *held_out)
            steps_left, goes_on, is_fresh = learner.team.least(affordable, not signals, not journal.is_save_due)
            if not goes_on or not is_fresh:
                _collect(learner, journal)
                journal.save(learner.state())
            if not goes_on:
                raise KeyboardInterrupt
            learner.compile_if_repaid(position.step, steps_left * clock.usual_step)
            rate = learning_rate(settings, position.advance(steps_left))
            learner.step(batch, rate, position)
            clock.steps.append(time.monotonic() - ticked)
            ticked += clock.steps[-1]
            _add(position.tally, images=batch.size, lr=rate, seconds=clock.steps[-1])
            progress.advance(batch.size, _collect(learner, journal) if position.batch % READ_EVERY_STEPS == 1 else None)
            if position.fraction >= 1:
                break


def _end_epoch(learner: Learner, feed: BatchLoader, journal: Journal) -> None:
    position, started, rows = journal.position, time.monotonic(), feed.dataset.rows["val"]
    _collect(learner, journal)
    logits = (
        learner.logits(feed.validation(max(1, feed.batch_size // (position.passes * feed.team.size))))
        if len(rows)
        else None
    )
    tally = position.tally
    training = {
        "train_loss": tally["loss"] / tally["images"],
        "train_accuracy": tally["hits"] / tally["images"],
        "lr": tally["lr"] / position.batch,
        "images_per_second": tally["images"] / max(tally["seconds"], 1e-6),
        "seconds": tally["seconds"] + time.monotonic() - started,
    }
    position.epoch, position.batch, position.tally = position.epoch + 1, 0, {}
    journal.judge(learner.kept, training, logits, feed.dataset.labels[rows])
    if position.waited >= (learner.settings.patience or math.inf) and position.fraction < 1:
        log.info(f"Stopping early: no better epoch since epoch {position.best_epoch}.")
        position.fraction = 1.0
    journal.save(learner.state(), ends_epoch=True)
    journal.clock.between_epochs = time.monotonic() - started


def _collect(learner: Learner, journal: Journal) -> str:
    """Move the device's sums into the epoch's tally, and word the mean loss."""
    tally = journal.position.tally
    for loss, hits in learner.team.gather(learner.sums.tolist()):
        _add(tally, loss=loss, hits=hits)
    learner.sums.zero_()
    journal.require_finite(tally["loss"])
    return f"loss {tally['loss'] / tally.get('images', 1):.3f}"


def _add(tally: dict[str, float], **amounts: float) -> None:
    for key, amount in amounts.items():
        tally[key] = tally.get(key, 0.0) + amount
