"""What is wrong with a run, the main problem first, and what to do about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import hypot

from cnncli.runtime.errors import listed
from cnncli.scoring.estimate import Estimate
from cnncli.scoring.intervals import Interval
from cnncli.scoring.metrics import Scores

_FEW_GROUPS, _WIDE_INTERVAL = 15, 0.3
_FEWEST_TO_JUDGE_A_CLASS = 3
_WORTHWHILE_GAIN, _LARGE_GAP = 0.015, 0.08


@dataclass(frozen=True)
class Verdict:
    finding: str
    advice: str


def judge(
    history: Sequence[Mapping],
    scores: Scores,
    has_backbone: bool,
    *,
    interval: Interval | None = None,
    expected: Estimate | None = None,
    on_half: Scores | None = None,
    has_shifted: bool = False,
    split: str = "test",
    is_out_of_fold: bool = False,
) -> list[Verdict]:
    """The findings about a run, in order of importance.

    Args:
        history: the run's epochs.
        scores: the figures that it leads with.
        has_backbone: whether its first layer is pretrained.
        interval: their main figure's, if it was widened.
        expected: where `scores` are a test's, the figures on held-out images from the training data.
        on_half: the figures of `expected`, or else of `scores`, after training on half as many images.
        has_shifted: whether many of the scored images are unfamiliar to the model.
        split: what to call the images of `scores`.
        is_out_of_fold: whether `scores` already rest on the training images, each held out in turn.
    """
    stronger = (
        "`train.finetune: full` or a larger `data.size`"
        if has_backbone
        else "more filters or layers under `model`, or a `pretrained` first layer"
    )
    if shift := _shift(scores, expected, has_shifted, split):
        return [shift, *_weak_classes(scores)]  # the curves say nothing about images that they never saw
    interval = interval or scores.main_interval
    verdicts = [*_too_few(scores, interval, is_out_of_fold), *_no_better(scores, interval, stronger)]
    verdicts += _weak_classes(scores)
    epochs = [line for line in history if line["val_loss"] is not None]
    if history and history[-1].get("epoch") == 0:  # a head alone, whose penalty already sets how closely it fits
        verdicts += _more_images(history[-1], expected.value if expected else scores.main, on_half, stronger)
    elif epochs:
        verdicts += _fit(epochs, scores, stronger)
    elif history:
        verdicts.append(Verdict("There were no validation images to judge the fit by.", "Set `data.val`."))
    return verdicts or [
        Verdict("It neither overfitted nor underfitted, and no class lags.", "No setting needs to change.")
    ]


def _shift(test: Scores, expected: Estimate | None, has_shifted: bool, split: str) -> Verdict | None:
    signs = ["many are unfamiliar to the model"] * has_shifted
    if expected:
        by_chance = hypot(test.main_interval[1] - test.main, expected.value - expected.interval[0])
        if expected.value - test.main > max(_LARGE_GAP, by_chance):
            signs.insert(
                0, f"the score is {test.main:.0%} on them, and {expected.value:.0%} on held-out training images"
            )
    if not signs:
        return None
    return Verdict(
        f"The {split} images differ from the training images: {'; '.join(signs)}.",
        f"Compare the two sets for camera, light, place and labelling. Train on some like the {split} images; "
        "`cnn evaluate --robustness` shows which changes the model is weak to.",
    )


def _too_few(scores: Scores, interval: Interval, is_out_of_fold: bool) -> list[Verdict]:
    if scores.groups >= _FEW_GROUPS and interval[1] - interval[0] <= _WIDE_INTERVAL:
        return []
    what, more = ("groups", "other subjects or scenes") if scores.groups < scores.images else ("images", "images")
    return [
        Verdict(
            f"There are too few {what} to tell: with {scores.groups:,} held out, the true score may be anywhere from "
            f"{interval[0]:.0%} to {interval[1]:.0%}.",
            f"Add {more}."
            if is_out_of_fold
            else f"Add {more}, or score on all that you have with `cnn train --folds 5`.",
        )
    ]


def _no_better(scores: Scores, interval: Interval, stronger: str) -> list[Verdict]:
    if interval[0] > scores.main_baseline:
        return []
    blind = "always giving the commonest answer" if scores.map is None else "answers that ignore the image"
    return [
        Verdict(
            f"The score is not clearly above the baseline of {blind} ({scores.main_baseline:.0%}).",
            f"Look at `cnn check` and `cnn preview`, add images, or try {stronger}.",
        )
    ]


def _weak_classes(scores: Scores) -> list[Verdict]:
    classes, verdicts = scores.per_class.items(), []
    missed = sorted((c.recall, name) for name, c in classes if c.support >= _FEWEST_TO_JUDGE_A_CLASS and c.recall < 0.5)
    if missed:
        supports = [c.support for c in scores.per_class.values()]
        is_rare = scores.per_class[missed[0][1]].support < max(supports) / 2
        verdicts.append(
            Verdict(
                f"{'A class is' if len(missed) == 1 else f'{len(missed):,} classes are'} mostly missed: "
                f"{listed((f'{name} ({recall:.0%} found)' for recall, name in missed), 4)}.",
                "Add images of such classes, and check their labels."
                + (" `train.balance: weights` or a `--threshold` finds more, with more false alarms." * is_rare),
            )
        )
    named = {name for _, name in missed}
    loose = sorted(
        (c.precision, name)
        for name, c in classes
        if c.support and c.answered >= _FEWEST_TO_JUDGE_A_CLASS and c.precision < 0.5 and name not in named
    )
    if loose:
        verdicts.append(
            Verdict(
                "Some answers are mostly wrong: "
                f"{listed((f'{name} ({right:.0%} right)' for right, name in loose), 4)}.",
                "Add images of the classes that are taken for these, or raise their `--threshold`.",
            )
        )
    if not verdicts and scores.map is None and scores.accuracy - scores.balanced_accuracy > 0.1:
        verdicts.append(Verdict("Rare classes do much worse than common ones.", "Set `train.balance: weights`."))
    return verdicts


def _more_images(head: Mapping, held_out: float, on_half: Scores | None, stronger: str) -> list[Verdict]:
    if on_half:
        helps = held_out - on_half.main >= _WORTHWHILE_GAIN
        form = ".1%" if on_half.map is None else ".3f"
        evidence = f"half of them give {on_half.main:{form}}, and all {held_out:{form}}"
    else:
        helps = head["train_accuracy"] - held_out > 0.05
        evidence = f"it is {head['train_accuracy']:.0%} right on those it learnt, and {held_out:.0%} on others"
    if helps:
        return [Verdict(f"More images would still help: {evidence}.", "Add some, of other subjects or scenes.")]
    if held_out < 0.95:
        return [
            Verdict(f"More of the same images would help little: {evidence}.", f"Check the labels, or try {stronger}.")
        ]
    return []


def _fit(epochs: Sequence[Mapping], scores: Scores, stronger: str) -> list[Verdict]:
    last, losses = epochs[-1], [line["val_loss"] for line in epochs]
    gap = last["train_accuracy"] - last["val_accuracy"]
    rebounded = last["val_loss"] > 1.15 * min(losses) + 0.02 and last["train_loss"] < last["val_loss"]
    is_improving = losses[-1] <= 1.02 * min(losses) and losses[-1] < 0.97 * losses[max(0, int(0.7 * len(losses)) - 1)]
    if last["train_accuracy"] > scores.baseline and (gap > 0.08 or (rebounded and gap > 0.02)):
        return [
            Verdict(
                f"It overfitted: {last['train_accuracy']:.0%} right on training images, "
                f"{last['val_accuracy']:.0%} on validation images.",
                "More images would help most; else add keys under `augment`, a `dropout` layer, or more "
                "`train.weight_decay`.",
            )
        ]
    if is_improving and last["val_accuracy"] < 0.99:
        return [Verdict("It was still improving when it ended.", "Raise `train.epochs`.")]
    if max(last["train_accuracy"], last["val_accuracy"], scores.map or 0) < 0.9:
        finding = f"It underfitted: only {last['train_accuracy']:.0%} right even on training images."
        return [Verdict(finding, f"More images would help little. Try {stronger}.")]
    return []
