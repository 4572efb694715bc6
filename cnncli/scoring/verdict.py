"""What the curves say about a run, and the key to change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cnncli.scoring.metrics import Scores


@dataclass(frozen=True)
class Verdict:
    finding: str
    advice: str


def judge(history: Sequence[Mapping], scores: Scores, has_backbone: bool) -> list[Verdict]:
    epochs = [line for line in history if line["val_loss"] is not None]
    stronger = (
        "`train.finetune: full` or a larger `data.size`"
        if has_backbone
        else "more filters or layers under `model`, or a `pretrained` first layer"
    )
    verdicts = []
    if scores.interval[0] <= scores.baseline and (scores.map or 0) < 0.9:
        verdicts.append(
            Verdict(
                "The score is not clearly above always giving the commonest answer.",
                f"Look at `cnn check` and `cnn preview`, add images, or try {stronger}.",
            )
        )
    if not epochs:
        return verdicts or [Verdict("There were no validation images to judge the fit by.", "Set `data.val`.")]
    last, losses = epochs[-1], [line["val_loss"] for line in epochs]
    gap = last["train_accuracy"] - last["val_accuracy"]
    rebounded = last["val_loss"] > 1.15 * min(losses) + 0.02 and last["train_loss"] < last["val_loss"]
    is_improving = losses[-1] <= 1.02 * min(losses) and losses[-1] < 0.97 * losses[max(0, int(0.7 * len(losses)) - 1)]
    if gap > 0.08 or (rebounded and gap > 0.02):
        verdicts.append(
            Verdict(
                f"It overfitted: {last['train_accuracy']:.0%} right on training images, "
                f"{last['val_accuracy']:.0%} on validation images.",
                "Add images, keys under `augment`, a `dropout` layer, or more `train.weight_decay`.",
            )
        )
    elif is_improving and last["val_accuracy"] < 0.99:
        verdicts.append(Verdict("It was still improving when it ended.", "Raise `train.epochs`."))
    elif max(last["train_accuracy"], last["val_accuracy"], scores.map or 0) < 0.9:
        finding = f"It underfitted: only {last['train_accuracy']:.0%} right even on training images."
        verdicts.append(Verdict(finding, f"Try {stronger}."))
    if scores.map is None and scores.accuracy - scores.balanced_accuracy > 0.1:
        verdicts.append(Verdict("Rare classes do much worse than common ones.", "Set `train.balance: weights`."))
    return verdicts or [Verdict("It neither overfitted nor underfitted.", "No setting needs to change.")]
