"""A model's one-page report."""

import yaml

from cnncli.layers.summary import summarize
from cnncli.runs.model import Model
from cnncli.scoring.evaluation import Evaluation


def report_page(model: Model, evaluation: Evaluation) -> str:
    from cnncli.nn.network import plan_card
    from cnncli.reports import pages

    card, run = model.card, model.run
    config = run.config_file.read_text(encoding="utf-8") if run else yaml.safe_dump({"model": card.layers})
    name, history = (run.path.name, run.history) if run else (model.file.name, [])
    return pages.report(name, evaluation, card, summarize(plan_card(card)), history, config)
