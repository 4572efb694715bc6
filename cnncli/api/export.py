"""Taking a model elsewhere: as ONNX, as 8-bit ONNX, or as a bundle that predicts without torch."""

import json
import os
import shutil
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from cnncli import runtime
from cnncli.analysis.evaluate import score_samples
from cnncli.data.images import decode_all
from cnncli.data.tree import find_images
from cnncli.runs.answers import Answers, read_answers
from cnncli.runs.folder import Run
from cnncli.runs.lineage import learnt_splits, was_trained_in_memory
from cnncli.runs.model import Model, ModelSource, find_model, onnx_output
from cnncli.runs.speed import Measured, images_per_second
from cnncli.runs.split_file import Line, read_split
from cnncli.runtime.card import Card, StoredRules
from cnncli.runtime.engine import PROBABILITIES, UNFAMILIAR, OnnxEngine
from cnncli.runtime.errors import CnnError, UserError
from cnncli.runtime.predictor import Predictor
from cnncli.runtime.seal import ONNX_KEY
from cnncli.runtime.task import Thresholds
from cnncli.scoring.evaluation import Evaluation
from cnncli.support import files
from cnncli.support.outputs import Output, protecting_inputs
from cnncli.support.progress import log

_CHECK_IMAGES = 16
_NO_IMAGES = "An export is checked on real images, and the run's are not at hand. Name some in --images."
_CALIBRATION_IMAGES, _CALIBRATION_BYTES = (128, 1000), 200_000_000  # as many as fit, within these bounds

_BUNDLE_README = """# An image classifier

    pip install -r requirements.txt
    python -m predictor reference.png

Run that in this folder. It should print what reference.json holds, to within 0.001. In Python:

    from predictor.engine import OnnxEngine
    from predictor.predictor import Predictor

    for answer in Predictor(OnnxEngine("model.onnx")).predict(["photo.jpg"]):
        print(answer.label, answer.probabilities)

To serve it over HTTP, with a page at http://127.0.0.1:8000/ and the API at /docs (`--help` lists the options):

    pip install -r requirements-serving.txt
    python -m predictor.serving
    curl -F file=@reference.png http://127.0.0.1:8000/predict

HEIC photos also need `pip install pillow-heif` (whose wheels are under the GPLv2), DICOM files `pydicom`, and
multi-band TIFFs `tifffile imagecodecs`.
"""
_SERVING_REQUIREMENTS = """-r requirements.txt
fastapi>=0.115
httptools>=0.6
prometheus-client>=0.20
python-multipart>=0.0.18
starlette>=0.46
uvicorn>=0.30
uvloop>=0.19; sys_platform != "win32"
"""

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Exported:
    path: Path
    difference: float | None  # the largest in any probability between fp32 and torch; None if not checked anew
    checked_images: int
    fp32: Measured | None = None  # these four only for int8
    int8: Measured | None = None
    scored_images: int = 0
    layers_in_int8: float | None = None  # the share that compute in 8 bits; all store their weights so


@protecting_inputs()
def export(
    model: ModelSource = None,
    *,
    out: PathLike | None = None,
    bundle: PathLike | None = None,
    int8: bool = False,
    max_drop: float | None = None,
    min_confidence: float | None = None,
    thresholds: Thresholds = None,
    always_answer: bool = False,
    images: PathLike | None = None,
    force: bool = False,
) -> Exported:
    """Write an ONNX file, checked against the torch model on real images.

    Args:
        model: A run, its weights file or a loaded model; by default the newest finished run.
        out: The file. By default `model.onnx` (or `model.int8.onnx`) beside the weights.
        bundle: In place of a file, a new folder with the model and a predictor that needs no torch.
        int8: Quantise, calibrating on the run's training images and scoring on its held-out images.
        max_drop: The points that int8 may lose: by default 1, or one image if that is more. Past them fewer layers
            compute in 8 bits, and at last it is refused.
        min_confidence: A rule for the file to answer by, unless its caller gives another; see `predict`.
        thresholds: Likewise.
        always_answer: Likewise.
        images: Images to check on, in place of the run's own.
        force: Replace a file that is no earlier export, or write into a folder that holds files.
    """
    found = find_model(model, "cpu")
    lines, rules = read_split(found.run) if found.run else [], _rules(found, min_confidence, thresholds, always_answer)
    target = _target(found.file, out, bundle, int8, force)
    if rules and target.path.resolve() == found.file.with_suffix(".onnx").resolve():
        raise UserError(f"{target.path} answers for its run, and so holds no rules. Name an --out or a --bundle.")
    held_out = _held_out(found.run, lines) if found.run else []
    if int8 and not held_out:
        raise UserError("--int8 needs the model's run, with validation images to measure the loss on.")
    is_in_memory = bool(found.run and was_trained_in_memory(found.run))
    if int8 and is_in_memory:
        raise UserError(f"--int8 needs the run's image files, and {found.run} was trained on data in memory.")
    if images is not None and not isinstance(images, str | os.PathLike):
        raise UserError("`images` names a folder of images to check on. Without it, the run's own check is kept.")
    paths = (
        list(islice(find_images([os.fspath(images)]), 1000)) if images else [line.path for line in held_out or lines]
    )
    if found.is_onnx or (found.layers and (images or not is_in_memory)):
        pixels = _some_pixels(paths, found.card, _CHECK_IMAGES)
        content, difference = found.to_onnx(pixels, is_exact=not int8, rules=rules)
        result = Exported(target.path, difference, len(pixels))
    else:
        content, result = _runs_own_export(found, not int8, rules), Exported(target.path, None, 0)
    if int8:
        fair = read_answers(found.run) if found.run and held_out[0].split in learnt_splits(found.run) else None
        allowed = max(1.0, 100 / len(held_out)) if max_drop is None else max_drop
        content, result = _quantized(content, result, lines, held_out, fair, allowed)
    if bundle:
        _write_bundle(target, content)
    else:
        target.write(content)
    return result


def _rules(
    model: Model, min_confidence: float | None, thresholds: Thresholds, always_answer: bool
) -> StoredRules | None:
    model.rules(min_confidence, thresholds, always_answer)  # refuses what does not suit the model
    by_name = dict.fromkeys(model.classes, thresholds) if isinstance(thresholds, int | float) else thresholds or {}
    rules = StoredRules(min_confidence or 0.0, {name: float(value) for name, value in by_name.items()}, always_answer)
    return None if rules == StoredRules() else rules


def _held_out(run: Run, lines: list[Line]) -> list[Line]:
    """The validation images; or the test images, if there are no others or the model went on to learn those."""
    val, test = ([line for line in lines if line.split == split] for split in ("val", "test"))
    return test or val if "val" in learnt_splits(run) else val or test


def _runs_own_export(model: Model, is_exact: bool, rules: StoredRules | None) -> bytes:
    """The file that was checked when training ended: a user's module cannot be built again, nor arrays read again."""
    from cnncli.nn.onnx_edits import with_metadata

    engine = model.engine
    if not isinstance(engine, OnnxEngine):
        raise UserError(_NO_IMAGES)
    kept = {key: value for key, value in engine.metadata.items() if key != ONNX_KEY and is_exact and not rules}
    card = replace(model.card, rules=rules or model.card.rules)
    return with_metadata(Path(engine.name).read_bytes(), kept | card.to_metadata())


def _quantized(
    content: bytes, result: Exported, lines: list[Line], held_out: list[Line], fair: Answers | None, max_drop: float
) -> tuple[bytes, Exported]:
    """The fastest 8-bit model that loses no more than `max_drop` on the `held_out` images.

    If the model went on to learn those, it is too sure of them to show a loss. Then its `fair` answers are scored,
    each moved as far as rounding moves the model's own.
    """
    from cnncli.nn.quantize import attempts, quantize

    exact = _answers(engine := OnnxEngine(content), held_out)
    card, hashes = engine.card, {line.path: line.hash for line in held_out}

    def measure(content: bytes, found: Evaluation | None = None) -> tuple[Measured, int]:
        """A model's figures, and how many images it calls unfamiliar."""
        engine = OnnxEngine(content)
        found = found or _answers(engine, held_out)
        unfamiliar = int(np.sum(found.outputs.get(UNFAMILIAR, 0)))
        if fair:
            rows = fair.find(np.array([hashes[sample.path] for sample in found.samples], "S32"))[1]
            moved = _moved(fair.probabilities[rows], exact.probabilities, found.probabilities, card.multi_label)
            found = replace(found, outputs={PROBABILITIES: moved})
        return Measured(
            len(content), images_per_second(engine, card.preprocessing.shape), found.scores.main
        ), unfamiliar

    before, unfamiliar_before = measure(content, exact)
    count = int(np.clip(_CALIBRATION_BYTES // np.prod(card.preprocessing.shape), *_CALIBRATION_IMAGES))
    training = _some_pixels([line.path for line in lines if line.split == "train"], card, count)
    for attempt in attempts(content, training):
        after, unfamiliar = measure(smaller := quantize(content, attempt))
        drop = 100 * (before.score - after.score)
        withheld = 100 * (unfamiliar - unfamiliar_before) / len(held_out)
        if max(drop, withheld) <= max_drop + 1e-9:
            found = {"fp32": before, "int8": after, "scored_images": len(held_out), "layers_in_int8": attempt.share}
            return smaller, replace(result, **found)  # type: ignore[arg-type]
        loss = (
            f"loses {drop:.1f} points ({before.score:.1%} to {after.score:.1%} on {len(held_out):,} images)"
            if drop >= withheld
            else f"calls {unfamiliar:,} of {len(held_out):,} images unfamiliar, where fp32 calls {unfamiliar_before:,}"
        )
        log.info(f"With {attempt.share:.0%} of its layers computing in 8 bits, the model {loss}.")
    raise CnnError(
        f"int8 {loss}, over the {max_drop:.3g} allowed, so nothing was written. "
        f"--max-drop {np.ceil(max(drop, withheld)):g} accepts that."
    )


def _target(weights: Path, out: PathLike | None, bundle: PathLike | None, int8: bool, force: bool) -> Output:
    if bundle:
        if out:
            raise UserError("--bundle names where the model goes, so it takes no --out.")
        if Path(bundle).is_file() or (Path(bundle).exists() and any(Path(bundle).iterdir()) and not force):
            raise UserError(f"{bundle} exists already. Name a new folder, or write into it with --force.")
    usual = weights.with_suffix(".int8.onnx" if int8 else ".onnx")
    path = Path(bundle, "model.onnx") if bundle else Path(out or usual)
    is_usual, run = path.resolve() == usual.resolve(), Run(path.parent)
    if run.exists and (bundle or (path.name == run.onnx_file.name and not is_usual)):
        raise UserError(f"{path} is a run's own full-precision export. Give this one another name.")
    return onnx_output(path, force or (is_usual and run.exists))  # there it may be damaged, and is ours all the same


def _some_pixels(paths: list[str], card: Card, count: int) -> np.ndarray:
    chosen = [paths[row] for row in np.random.default_rng(0).permutation(len(paths))[:count]]
    found = [image.pixels for image in decode_all(chosen, card.preprocessing, "Reading") if image.pixels is not None]
    if not found:
        raise UserError(_NO_IMAGES)
    return np.stack(found)


def _answers(engine: OnnxEngine, lines: list[Line]) -> Evaluation:
    evaluation = score_samples(Predictor(engine), [line.sample(engine.card.multi_label) for line in lines], "val")
    return replace(evaluation, rules=None)  # whatever rules the file stores


def _moved(start: np.ndarray, before: np.ndarray, after: np.ndarray, multi_label: bool) -> np.ndarray:
    """The probabilities `start`, after the change of logits that turns `before` into `after`."""
    start, before, after = (part.astype(float).clip(1e-30, 1 - 1e-7) for part in (start, before, after))
    yes, no = start * after / before, (1 - start) * (1 - after) / (1 - before)
    return yes / (yes + no if multi_label else yes.sum(axis=1, keepdims=True))


def _write_bundle(model: Output, content: bytes) -> None:
    """It is put together under another name, so that a failure leaves no half of it."""
    folder = model.path.parent.absolute()
    partial = folder.with_name(folder.name + files.PARTIAL)
    try:
        package, skipped = Path(runtime.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(package, partial / "predictor", ignore=skipped, dirs_exist_ok=True)
        onnx_output(partial / model.path.name, force=True).write(content)
        files.write(partial / "requirements.txt", "numpy>=2\nonnxruntime>=1.20\npillow>=11.3\n")
        files.write(partial / "requirements-serving.txt", _SERVING_REQUIREMENTS)
        files.write(partial / "README.md", _BUNDLE_README)
        # Generated, so that no one's training image travels with the model.
        colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(colours).resize((320, 240)).save(partial / "reference.png")
        (answer,) = Predictor(OnnxEngine(content)).predict(partial / "reference.png")
        files.write(partial / "reference.json", json.dumps(answer.to_json() | {"path": "reference.png"}) + "\n")
        if folder.exists():
            files.move_into(partial, folder)
        else:
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
