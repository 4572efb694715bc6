"""Finding a trained model, and the fastest way to run it."""

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from cnncli.runs.folder import RUNS, Run, newest_finished
from cnncli.runtime.engine import Engine, OnnxEngine
from cnncli.runtime.errors import UserError
from cnncli.support import machine
from cnncli.support.files import file_digest
from cnncli.support.progress import log

SOURCE_KEY = "source_sha256"  # in an ONNX file's metadata: the weights file that it was made from

LARGE_JOB = 2000  # images: from here on, a GPU repays importing torch
_HANDFUL = 4

ModelSource = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Stored:
    file: Path  # safetensors or ONNX
    run: Run | None

    @property
    def is_onnx(self) -> bool:
        return self.file.suffix.lower() == ".onnx"

    @property
    def folder(self) -> Path:
        """Where pictures and pages about this model go."""
        return self.run.path if self.run else RUNS

    def weights(self, purpose: str) -> Path:
        if self.is_onnx:
            raise UserError(f"To {purpose} takes a run or its model.safetensors; an ONNX file is not enough.")
        return self.file


def find_model(source: ModelSource) -> Stored:
    """A run's model, a file, or with None the newest finished run's."""
    if source is None:
        source = newest_finished()
        log.info(f"Using {source}.")
    path = Path(source)
    if not path.exists():
        raise UserError(f"The model {path} does not exist.")
    if path.is_file():
        run = Run(path.parent)
        return Stored(path, run if path in (run.model_file, run.onnx_file) and run.config_file.exists() else None)
    run = Run(path)
    run.require_single()
    if not run.model_file.exists():
        if run.onnx_file.exists():
            return Stored(run.onnx_file, None)
        advice = f" Go on training with `{run.resume_command}`." if run.config_file.exists() else ""
        raise UserError(f"There is no model in {path}.{advice}")
    if run.config_file.exists() and not run.is_finished:
        log.warning(f"{path} has not finished, so this is its best model so far.")
    return Stored(run.model_file, run if run.config_file.exists() else None)


def open_engine(stored: Stored, device: str = "auto", images: int = LARGE_JOB - 1) -> Engine:
    """ONNX Runtime on a CPU, which needs no torch; torch on a GPU, or when there is no matching ONNX file.

    `images` is the size of the job, if it is known.
    """
    if stored.is_onnx:
        if device not in ("auto", "cpu"):
            raise UserError(f"An ONNX file runs on the CPU. For --device {device}, name the run in --model.")
        engine = OnnxEngine(stored.file)
        if stored.run and stored.run.model_file.exists() and not _is_made_from(engine, stored.run.model_file):
            raise UserError(f"{stored.file} is older than the weights beside it. Write it anew with `cnn export`.")
        return engine
    wants_gpu = device == "auto" and images >= LARGE_JOB and machine.nvidia_gpu() and importlib.util.find_spec("torch")
    if wants_gpu:
        from cnncli.nn.device import choose_device

        device = str(choose_device())
    if device in ("auto", "cpu") and (twin := _onnx_twin(stored.file, images > _HANDFUL)):
        return twin
    from cnncli.nn.device import choose_device
    from cnncli.nn.inference import TorchEngine
    from cnncli.nn.store import load_model

    return TorchEngine(*load_model(stored.file), choose_device(device))


def _onnx_twin(weights: Path, optimize: bool) -> OnnxEngine | None:
    if not (file := weights.with_suffix(".onnx")).exists():
        return None
    try:
        if _is_made_from(engine := OnnxEngine(file, optimize), weights):
            return engine
    except UserError:
        pass  # the weights can still answer
    log.warning(f"{file} does not match {weights.name}, so torch is used. `cnn export` writes it anew.")
    return None


def _is_made_from(engine: OnnxEngine, weights: Path) -> bool:
    return engine.metadata.get(SOURCE_KEY) == file_digest(weights)
