"""A model's one-page report."""

from pathlib import Path

import yaml

from cnncli.layers.summary import summarize
from cnncli.runs.model import Model
from cnncli.scoring.evaluation import Evaluation
from cnncli.support import files


def write_report(model: Model, evaluation: Evaluation, out: Path) -> None:
    from cnncli.nn.network import plan_card
    from cnncli.reports import pages

    card, run = model.card, model.run
    config = run.config_file.read_text(encoding="utf-8") if run else yaml.safe_dump({"model": card.layers})
    name, history = (run.path.name, run.history) if run else (model.file.name, [])
    files.write(out, pages.report(name, evaluation, card, summarize(plan_card(card)), history, config))
