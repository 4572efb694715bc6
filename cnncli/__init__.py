"""From a folder of labelled images to a classifier that its owner can trust.

    run = cnncli.train("photos")
    for answer in cnncli.load(run).predict(["a.jpg", "b.jpg"]):
        print(answer.label, answer.confidence)

Each name is imported when it is first used, so that predicting never waits for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cnncli.runtime.errors import CnnError, UnreadableImage, UserError

if TYPE_CHECKING:
    from cnncli.runs.folder import Run
    from cnncli.runtime.decision import Prediction
    from cnncli.runtime.predictor import Predictor
    from cnncli.verbs.check import check
    from cnncli.verbs.describe import build, preview, summary
    from cnncli.verbs.evaluate import evaluate
    from cnncli.verbs.explain import explain
    from cnncli.verbs.export import export
    from cnncli.verbs.folds import cross_validate
    from cnncli.verbs.init import init
    from cnncli.verbs.predict import load
    from cnncli.verbs.robustness import robustness
    from cnncli.verbs.runs import list_runs
    from cnncli.verbs.similar import similar
    from cnncli.verbs.sweep import sweep
    from cnncli.verbs.train import Interrupted, train

__all__ = [
    "CnnError", "Interrupted", "Prediction", "Predictor", "Run", "UnreadableImage", "UserError", "build", "check",
    "cross_validate", "evaluate", "explain", "export", "init", "list_runs", "load", "preview", "robustness",
    "similar", "summary", "sweep", "train",
]  # fmt: skip

# The rest live in the verb of their own name.
_HOMES = {
    "Interrupted": "verbs.train",
    "Prediction": "runtime.decision",
    "Predictor": "runtime.predictor",
    "Run": "runs.folder",
    "build": "verbs.describe",
    "cross_validate": "verbs.folds",
    "list_runs": "verbs.runs",
    "load": "verbs.predict",
    "preview": "verbs.describe",
    "summary": "verbs.describe",
}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'cnncli' has no attribute {name!r}")
        return getattr(import_module(f"cnncli.{_HOMES.get(name, f'verbs.{name}')}"), name)

    def __dir__() -> list[str]:
        return __all__
