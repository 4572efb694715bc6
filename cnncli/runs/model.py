"""A trained model on disk: finding it, opening it once, and the fastest way to run it."""

import importlib.util
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cnncli.runs.folder import RUNS, Run, newest_finished
from cnncli.runtime.card import Card, StoredRules
from cnncli.runtime.engine import EMBEDDINGS, Engine, OnnxEngine
from cnncli.runtime.errors import UserError, unreadable_weights
from cnncli.runtime.predictor import Predictor
from cnncli.runtime.seal import ONNX_KIND
from cnncli.support import machine
from cnncli.support.files import file_digest
from cnncli.support.outputs import Output, protect
from cnncli.support.progress import log

if TYPE_CHECKING:
    from torch import nn

    from cnncli.layers.base import Layer, LayerPlan
    from cnncli.nn.familiarity import Familiarity
    from cnncli.nn.network import Network

LARGE_JOB = 2000  # images: from here on, a GPU repays the seconds that importing torch takes
_HANDFUL = 4
_SOURCE_KEY = "source_sha256"  # in an ONNX file's metadata: the weights file that it was made from


class Model(Predictor):
    """A trained model: `predict`, `stream` and `embed` answer, `module` gives it in torch, and `card` describes it.

    Its `engine` and its torch `network` are each opened once, when they are first needed.
    """

    def __init__(
        self, file: Path, run: Run | None, device: str = "auto", layers: "Sequence[Layer] | None" = None
    ) -> None:
        """`layers` are those of a config that the user runs, in place of the card's. Only they may name a module."""
        self.file, self.run, self.device, self._given_layers = file, run, device, layers
        self.is_onnx = file.suffix.lower() == ".onnx"
        protect([file, *(run.own_files if run else ())])
        self.job_size: int | None = None  # images; set it before the engine is opened, to get the one that suits

    @classmethod
    def of_run(cls, run: Run, device: str = "auto", layers: "Sequence[Layer] | None" = None) -> "Model":
        return cls(run.model_file, run, device, layers)

    @property
    def folder(self) -> Path:
        """Where pictures and pages about this model go."""
        return self.run.path if self.run else RUNS

    @cached_property
    def card(self) -> Card:  # type: ignore[override]
        if self.is_onnx:
            return self._onnx_file.card
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.file, "numpy") as file:
                return Card.from_metadata(file.metadata(), self.file)
        except SafetensorError as error:
            raise unreadable_weights(self.file, error) from None

    @cached_property
    def layers(self) -> "list[LayerPlan]":
        """Their shapes and costs. Empty if they include a user's module, since that would have to be imported."""
        from cnncli.layers import base, stack
        from cnncli.nn.network import plan_layers

        layers = self._given_layers or [base.parse_layer(layer) for layer in self.card.layers]
        if stack.user_modules(layers) and not self._given_layers:
            return []
        height, width, channels = self.card.preprocessing.shape
        return plan_layers(layers, (channels, height, width), self.card.task)

    @property
    def network(self) -> "Network":
        return self._stored[0]

    def module(self) -> "nn.Sequential":
        """A copy of the trained network, on the CPU and in eval mode.

        It takes floats in 0..1, shaped (batch, channels, height, width) at the size in `card.preprocessing`. The
        softmax (or sigmoid) of its logits is what `predict` gives.
        """
        from cnncli.nn.inference import calibrated_copy

        return calibrated_copy(self.network, self.card.temperature)

    @cached_property
    def engine(self) -> Engine:  # type: ignore[override]
        """ONNX Runtime on a CPU, which needs no torch; torch on a GPU, or when there is no matching ONNX file."""
        if self.is_onnx:
            return self._onnx_file
        device, is_large = self.device, (self.job_size or 0) >= LARGE_JOB
        if device == "auto" and is_large and machine.nvidia_gpu() and importlib.util.find_spec("torch") and self.layers:
            from cnncli.nn.device import choose_device

            device = str(choose_device())
        if device in ("auto", "cpu") and (exported := self._exported_engine()):
            return exported
        return self._torch_engine(device)

    def to_onnx(
        self, pixels: np.ndarray, is_exact: bool = True, rules: StoredRules | None = None
    ) -> tuple[bytes, float]:
        """An ONNX file's content, with these `rules`, and its largest difference from torch on these `pixels`.

        One that `is_exact` and has no rules names the weights file, and may then answer in its place.
        """
        from cnncli.nn.export import export

        source = {_SOURCE_KEY: file_digest(self.file)} if is_exact and not rules else {}
        return export(self.network, replace(self.card, rules=rules or self.card.rules), pixels, source, self._stored[1])

    def store_familiarity(self, familiarity: "Familiarity") -> None:
        """Add it to the weights file. This is the last step of training, before the engine is opened."""
        from cnncli.nn.store import save_model

        self._stored = self.network, familiarity
        save_model(self.file, self.network, self.card, familiarity)

    @cached_property
    def _stored(self) -> "tuple[Network, Familiarity | None]":
        if self.is_onnx:
            raise UserError("This takes a run or its model.safetensors; an ONNX file is not enough.")
        from cnncli.nn.store import load_model

        def plan() -> "list[LayerPlan]":
            if not self.layers:
                raise UserError(
                    f"{self.file} holds a user's own module, which cnn never imports on a file's word. "
                    "Such a model can only predict and be scored, on a CPU, through the model.onnx of its run."
                )
            return self.layers

        return load_model(self.file, plan)

    def _torch_engine(self, device: str) -> Engine:
        from cnncli.nn.device import choose_device
        from cnncli.nn.inference import ClassifierGraph, TorchEngine

        graph = ClassifierGraph(self.network, self.card, self._stored[1])
        return TorchEngine(graph, self.card.preprocessing, choose_device(device))

    @cached_property
    def _embedding_engine(self) -> Engine:
        return self.engine if EMBEDDINGS in self.engine.output_names else self._torch_engine(self.device)

    @cached_property
    def _onnx_file(self) -> OnnxEngine:
        if self.device not in ("auto", "cpu"):
            raise UserError(f"An ONNX file runs on the CPU. For --device {self.device}, name the run in --model.")
        engine = OnnxEngine(self.file)
        if self.run and self.run.model_file.exists() and not _is_made_from(engine, self.run.model_file):
            raise UserError(f"{self.file} is older than the weights beside it. Write it anew with `cnn export`.")
        return engine

    def _exported_engine(self) -> OnnxEngine | None:
        if not (file := self.file.with_suffix(".onnx")).exists():
            return None
        with suppress(UserError):  # the weights can still answer
            if _is_made_from(engine := OnnxEngine(file, optimize=(self.job_size or LARGE_JOB) > _HANDFUL), self.file):
                return engine
        log.warning(f"{file} does not match {self.file.name}, so torch is used. `cnn export` writes it anew.")
        return None


def onnx_output(path: Path, force: bool = False) -> Output:
    return Output(path, ONNX_KIND, force, (".onnx",))


ModelSource = str | os.PathLike[str] | Model | None


def find_model(source: ModelSource, device: str = "auto") -> Model:
    """A run's model, a file's, or with None the newest finished run's. A model that is open stays as it is."""
    if isinstance(source, Model):
        return source
    if source is None:
        source = newest_finished()
        log.info(f"Using {source}.")
    path = Path(source)
    if not path.exists():
        raise UserError(f"The model {path} does not exist.")
    run = Run(path.parent if path.is_file() else path)
    is_run = run.exists
    if path.is_file():
        return Model(path, run if is_run and path in (run.model_file, run.onnx_file) else None, device)
    run.require_single()
    if not run.model_file.exists():
        if run.onnx_file.exists():
            return Model(run.onnx_file, None, device)
        advice = f" Go on training with `{run.resume_command}`." if is_run else ""
        raise UserError(f"There is no model in {path}.{advice}")
    if is_run and not run.is_finished:
        log.warning(f"{path} has not finished, so this is its best model so far.")
    return Model(run.model_file, run if is_run else None, device)


def _is_made_from(engine: OnnxEngine, weights: Path) -> bool:
    return engine.metadata.get(_SOURCE_KEY) == file_digest(weights)
