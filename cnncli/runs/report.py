"""A model's one-page report."""

import yaml

from cnncli.layers.summary import summarize
from cnncli.runs.model import Model
from cnncli.scoring.estimate import Estimate
from cnncli.scoring.evaluation import Evaluation
from cnncli.scoring.outcome import Outcome
from cnncli.scoring.verdict import judge


def report_page(model: Model, evaluation: Evaluation, outcome: Outcome | None = None) -> str:
    """The page for a `model`'s `evaluation`. A run's own report leads with its `outcome`."""
    from cnncli.reports import pages

    card, run = model.card, model.run
    config = run.config_file.read_text(encoding="utf-8") if run else yaml.safe_dump({"model": card.layers})
    name, history = (run.path.name, run.history) if run else (model.file.name, [])
    if outcome:
        lead = pages.Lead(outcome.sentences(), outcome.verdicts)
    else:
        promised = Estimate.from_result(run.result) if run and run.is_finished else None
        promised = promised if promised and promised.source != "test" else None
        verdicts = judge(
            history,
            evaluation.scores,
            "pretrained" in card.layers[0],
            expected=promised,
            has_shifted=evaluation.has_shifted,
        )
        lead = pages.Lead([*evaluation.sentences(), *evaluation.suggestions()], [] if evaluation.exposure else verdicts)
    return pages.report(name, evaluation, lead, card, summarize(model.layers), history, config)
