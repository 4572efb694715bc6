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
    from cnncli.analysis.check import check
    from cnncli.analysis.compare import compare
    from cnncli.analysis.evaluate import evaluate
    from cnncli.analysis.explain import explain
    from cnncli.analysis.robustness import robustness
    from cnncli.analysis.similar import similar
    from cnncli.api.describe import build, preview, summary
    from cnncli.api.export import export
    from cnncli.api.folds import cross_validate
    from cnncli.api.init import init
    from cnncli.api.label import label, next_to_label
    from cnncli.api.predict import load
    from cnncli.api.runs import list_runs
    from cnncli.api.serve import serve
    from cnncli.api.sweep import sweep
    from cnncli.api.train import train
    from cnncli.runs.folder import Run
    from cnncli.runs.model import Model
    from cnncli.runtime.prediction import Prediction
    from cnncli.runtime.predictor import Predictor
    from cnncli.runtime.serving.limits import Limits
    from cnncli.training.launch import Interrupted

__all__ = [
    "CnnError", "Interrupted", "Limits", "Model", "Prediction", "Predictor", "Run", "UnreadableImage", "UserError",
    "build", "check", "compare", "cross_validate", "evaluate", "explain", "export", "init", "label", "list_runs",
    "load", "next_to_label", "preview", "robustness", "serve", "similar", "summary", "sweep", "train",
]  # fmt: skip

_MODULES = {
    **{name: f"analysis.{name}" for name in ("check", "compare", "evaluate", "explain", "robustness", "similar")},
    **{name: f"api.{name}" for name in ("export", "init", "serve", "sweep", "train")},
    **dict.fromkeys(("build", "preview", "summary"), "api.describe"),
    **dict.fromkeys(("label", "next_to_label"), "api.label"),
    "Interrupted": "training.launch",
    "Limits": "runtime.serving.limits",
    "Model": "runs.model",
    "Prediction": "runtime.prediction",
    "Predictor": "runtime.predictor",
    "Run": "runs.folder",
    "cross_validate": "api.folds",
    "list_runs": "api.runs",
    "load": "api.predict",
}

if not TYPE_CHECKING:  # so that type checkers still report a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'cnncli' has no attribute {name!r}")
        return getattr(import_module(f"cnncli.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
