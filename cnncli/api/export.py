"""Taking a model elsewhere: as ONNX, as 8-bit ONNX, or as a bundle that predicts without torch."""

import json
import os
import shutil
import time
from dataclasses import dataclass
from itertools import islice, repeat, takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from cnncli import runtime
from cnncli.analysis.evaluate import score_samples
from cnncli.data.images import decode_all
from cnncli.data.tree import find_images
from cnncli.runs.folder import Run
from cnncli.runs.model import ModelSource, find_model, onnx_output
from cnncli.runs.split_file import Line, read_split
from cnncli.runtime.card import Card
from cnncli.runtime.engine import OnnxEngine
from cnncli.runtime.errors import CnnError, UserError
from cnncli.runtime.predictor import Predictor
from cnncli.support import files
from cnncli.support.outputs import Output, protecting_inputs

_CHECK_IMAGES, _CALIBRATION_IMAGES = 16, 128

_BUNDLE_README = """# An image classifier

    pip install -r requirements.txt
    python -m predictor reference.png

Run that in this folder. It should print what reference.json holds, to within 0.001. In Python:

    from predictor.engine import OnnxEngine
    from predictor.predictor import Predictor

    for answer in Predictor(OnnxEngine("model.onnx")).predict(["photo.jpg"]):
        print(answer.label, answer.probabilities)

HEIC photos also need `pip install pillow-heif` (whose wheels are under the GPLv2), DICOM files `pydicom`, and
multi-band TIFFs `tifffile imagecodecs`.
"""

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Measured:
    bytes: int
    images_per_second: float
    score: float  # accuracy, or mAP


@dataclass(frozen=True)
class Exported:
    path: Path
    difference: float  # the largest in any probability, between the 32-bit export and torch
    checked_images: int
    fp32: Measured | None = None  # these three only for int8
    int8: Measured | None = None
    scored_images: int = 0


@protecting_inputs()
def export(
    model: ModelSource = None,
    *,
    out: PathLike | None = None,
    bundle: PathLike | None = None,
    int8: bool = False,
    max_drop: float = 1.0,
    images: PathLike | None = None,
    force: bool = False,
) -> Exported:
    """Write an ONNX file, checked against the torch model on real images.

    Args:
        model: A run, its weights file or a loaded model; by default the newest finished run.
        out: The file. By default `model.onnx` (or `model.int8.onnx`) beside the weights.
        bundle: In place of a file, a new folder with the model and a predictor that needs no torch.
        int8: Quantise, calibrating on the run's training images and scoring on its validation images.
        max_drop: Refuse an int8 model that loses more than this many points.
        images: Images to check on, in place of the run's own.
        force: Replace a file that is no earlier export, or write into a folder that holds files.
    """
    found = find_model(model, "cpu")
    lines, card = read_split(found.run) if found.run else [], found.card
    target = _target(found.file, out, bundle, int8, force)
    held_out = [line for line in lines if line.split == "val"] or [line for line in lines if line.split == "test"]
    if int8 and not held_out:
        raise UserError("--int8 needs the model's run, with validation images to measure the loss on.")
    paths = (
        list(islice(find_images([os.fspath(images)]), 1000)) if images else [line.path for line in held_out or lines]
    )
    pixels = _some_pixels(paths, card, _CHECK_IMAGES)
    content, difference = found.to_onnx(pixels, is_exact=not int8)
    result = Exported(target.path, difference, len(pixels))
    if int8:
        from cnncli.nn.quantize import quantize

        training = _some_pixels([line.path for line in lines if line.split == "train"], card, _CALIBRATION_IMAGES)
        before = _measure(content, held_out, pixels)
        after = _measure(content := quantize(content, training[:, None]), held_out, pixels)
        if (drop := 100 * (before.score - after.score)) > max_drop + 1e-9:
            raise CnnError(
                f"int8 loses {drop:.1f} points ({before.score:.1%} to {after.score:.1%} on {len(held_out):,} images), "
                f"over the {max_drop:g} allowed, so nothing was written. --max-drop {np.ceil(drop):g} accepts that."
            )
        result = Exported(target.path, difference, len(pixels), before, after, len(held_out))
    if bundle:
        _write_bundle(target, content)
    else:
        target.write(content)
    return result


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
        raise UserError("An export is checked on real images, and the run's are not at hand. Name some in --images.")
    return np.stack(found)


def _measure(content: bytes, lines: list[Line], pixels: np.ndarray) -> Measured:
    engine = OnnxEngine(content)
    samples = [line.sample(engine.card.multi_label) for line in lines]
    score = score_samples(Predictor(engine), samples, "val").scores.main
    batch, started = np.resize(pixels, (engine.batch_size, *pixels.shape[1:])), time.perf_counter()
    batches = takewhile(lambda _: time.perf_counter() < started + 0.5, repeat(batch))
    done = len(batch) * len(list(engine.map(engine, batches)))
    return Measured(len(content), done / (time.perf_counter() - started), score)


def _write_bundle(model: Output, content: bytes) -> None:
    """It is put together under another name, so that a failure leaves no half of it."""
    folder = model.path.parent.absolute()
    partial = folder.with_name(folder.name + files.PARTIAL)
    try:
        package, skipped = Path(runtime.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(package, partial / "predictor", ignore=skipped, dirs_exist_ok=True)
        onnx_output(partial / model.path.name, force=True).write(content)
        files.write(partial / "requirements.txt", "numpy>=2\nonnxruntime>=1.20\npillow>=11.3\n")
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
