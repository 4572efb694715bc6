"""Predict, evaluate and export."""

import csv
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CNN, cnn, cnn_json, config, folders, picture, probabilities, process, save
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import cnncli
from cnncli import UnreadableImage, UserError
from cnncli.runtime.engine import OnnxEngine
from cnncli.runtime.pixels import Preprocessing

# Runs a module with every installed package hidden but the named ones.
ONLY = """
import runpy, sys
allowed = {*sys.stdlib_module_names, *sys.argv.pop(1).split(",")}
class Hide:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in allowed and not name.startswith("_"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Hide())
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def doubtful(seed):
    """A picture between two classes, on which small differences show."""
    return Image.blend(picture(0, seed, (40, 30)), picture(1, seed, (40, 30)), 0.5)


def rewrite(source, target, change_tensors=lambda tensors: None, **card):
    with safe_open(source, "numpy") as file:
        metadata = file.metadata()
    change_tensors(tensors := load_file(source))
    save_file(tensors, target, metadata | {"cnncli": json.dumps(json.loads(metadata["cnncli"]) | card)})
    return target


def test_every_way_of_predicting_agrees(run):
    paths = [save(doubtful(seed), f"d/cat/{seed}.jpg") for seed in range(7)]
    expected = probabilities(cnncli.load(run).predict(paths))
    assert expected.max(1).min() < 0.9
    alone = [
        cnncli.load(shutil.copy(file, f"alone{number}{file.suffix}"))
        for number, file in enumerate((run.model_file, run.onnx_file))
    ]
    assert [type(predictor.engine).__name__ for predictor in alone] == ["TorchEngine", "OnnxEngine"]
    lines = cnn("predict", "d", "--model", run, "--format", "json", "--batch-size", 3).stdout.splitlines()
    for found in (
        *(probabilities(predictor.predict(paths, batch_size=size)) for predictor in alone for size in (1, 5)),
        probabilities(cnncli.load(run).predict([Image.open(path) for path in paths])),
        [list(json.loads(line)["probabilities"].values()) for line in lines],
        cnncli.evaluate("d", model="alone1.onnx").probabilities,
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    for split in ("val", "test"):
        again = cnn_json("evaluate", "--model", run, "--split", split)
        assert again["confusion"] == run.result[split]["confusion"]
        assert again["calibration_error"] == pytest.approx(run.result[split]["calibration_error"], abs=1e-4)


def test_the_api_takes_images_and_arrays_and_raises(run):
    predictor, image = cnncli.load(run), doubtful(0)
    forms = [save(image, "a.png"), image, np.asarray(image), np.asarray(image) / 255]
    found = probabilities(predictor.predict(forms))
    assert np.ptp(found[:3], axis=0).max() < 1e-6
    assert np.ptp(found, axis=0).max() < 0.1
    assert len(predictor.predict(np.stack([forms[2]] * 3))) == 3
    for wrong in ("missing.png", np.zeros((5, 20, 20), np.uint8), (1, 2)):
        with pytest.raises(UnreadableImage):
            predictor.predict(wrong)


def test_predict_never_imports_torch(run):
    program = "import sys; sys.modules['torch'] = None; from cnncli.cli import main; main()"
    result = process(sys.executable, "-c", program, "predict", save(picture(1, 0), "a.png"), "--model", run)
    assert result.stdout.startswith(b"a.png: dog "), result.stderr


def test_output_forms_keep_order_and_go_on_past_unreadable_files(run):
    shutil.copytree(run, "runs/newest")
    save(picture(2, 0), "in/b.png"), save(picture(0, 0), "in/sub/c.png"), Path("in/a.jpg").touch()
    result = cnn("predict", "in", "in/*.png", "--format", "json", "--top", 2, status=3)
    first, *rest = map(json.loads, result.stdout.splitlines())
    assert "newest" in result.stderr
    assert first == {"path": os.path.join("in", "a.jpg"), "error": "the file is empty"}
    assert [(line["label"], len(line["probabilities"])) for line in rest] == [("fox", 2), ("cat", 2), ("fox", 2)]
    rows = csv.DictReader(io.StringIO(cnn("predict", "in", "--format", "csv", status=3).stdout))
    assert [(row["label"], bool(row["error"])) for row in rows] == [("", True), ("fox", False), ("cat", False)]
    assert cnn_json("predict", "in/b.png", "--min-confidence", 1)["label"] is None
    assert "unsure" in cnn("predict", "in/b.png", "--min-confidence", 1).stdout
    assert cnn_json("predict", "in/b.png", "--threshold", "cat=0")["label"] == "cat"
    assert "Did you mean 'cat'" in cnn("predict", "in", "--threshold", "cats=0.5", status=2).stderr


@pytest.mark.parametrize("threads", [1, 2, 16])
@pytest.mark.parametrize(("side", "most"), [(12, 320), (1024, 21)])
def test_streaming_reads_ahead_at_most_320_images_or_64_mb(run, monkeypatch, threads, side, most):
    for module in ("predictor", "engine"):
        monkeypatch.setattr(f"cnncli.runtime.{module}.THREADS", threads)
    predictor, taken = cnncli.load(run), count()
    predictor.card = replace(predictor.card, preprocessing=Preprocessing(side, side))
    plain = predictor.outputs
    predictor.outputs = lambda pixels, *options: plain(pixels[:, :12, :12], *options)
    next(predictor.stream(np.zeros((4, 4), np.uint8) for _ in taken))
    assert next(taken) <= most


def test_answers_keep_their_order_when_an_early_batch_is_slow(run, monkeypatch):
    predictor, images = cnncli.load(run), [doubtful(seed) for seed in range(8)]
    one_by_one = [probabilities(predictor.predict(image))[0] for image in images]
    pauses, plain = iter([0.2]), OnnxEngine.__call__
    monkeypatch.setattr(OnnxEngine, "__call__", lambda *given: time.sleep(next(pauses, 0)) or plain(*given))
    np.testing.assert_allclose(probabilities(predictor.predict(images, batch_size=1)), one_by_one, atol=1e-6)


def test_a_closed_pipe_ends_it_quietly(run, pets):
    command = [*CNN, "predict", "--model", run, *[pets] * 40]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert child.stdout.readline()
        child.stdout.close()
        assert child.stderr.read() == b""
    assert child.returncode == 0


def test_tta_averages_over_the_flips_that_training_used(run):
    predictor, image = cnncli.load(run), doubtful(1).resize((12, 12))
    both = probabilities(predictor.predict([image, image.transpose(Image.FLIP_LEFT_RIGHT)]))
    assert np.ptp(both, axis=0).max() > 1e-3
    np.testing.assert_allclose(probabilities(predictor.predict(image, tta=True))[0], both.mean(0), atol=1e-5)


def test_copy_to_overwrites_nothing_and_stays_inside_its_folder(run):
    originals = [save(picture(0, seed), f"in/{seed}/a.png").read_bytes() for seed in range(2)]
    for _ in range(2):
        cnn("predict", "in", "--model", run, "--copy-to", "in/sorted")
    assert [Path("in/sorted/cat", name).read_bytes() for name in ("a.png", "a-2.png")] == originals
    assert len(list(Path("in/sorted").rglob("*.png"))) == 2
    cnn("predict", "in/0", "--model", rewrite(run.model_file, "m", classes=["../up", "b", "c"]), "--copy-to", "out")
    assert [path.parent.parent.name for path in Path().glob("**/*up/a.png")] == ["out"]


def test_names_stay_text_in_terminals_and_spreadsheets(run):
    model, image = (
        rewrite(run.model_file, "m.safetensors", classes=["=猫()\x1b[2J", "b", "c"]),
        save(picture(0, 0), "a.png"),
    )
    cnncli.export(model, images=".")
    legacy = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert process(*CNN, "predict", image, "--model", model, env=legacy).stdout.startswith(rb"a.png: =\u732b()\x1b[2J ")
    assert (
        "a.png,'=猫()"
        in process(*CNN, "predict", image, "--model", model, "--format", "csv", env=legacy).stdout.decode()
    )
    assert process(*CNN, "train", "--help", env=legacy).returncode == 0


def test_damaged_foreign_and_newer_files_are_named(run):
    class Trap:
        def __reduce__(self):
            return Path("ran").touch, ()

    Path("pickled.pt").write_bytes(pickle.dumps(Trap()))
    Path("cut.safetensors").write_bytes(run.model_file.read_bytes()[:-9])
    Path("cut.onnx").write_bytes(run.onnx_file.read_bytes()[:200])
    save_file({"a": np.zeros(1)}, "other.safetensors")
    rewrite(run.model_file, "newer.safetensors", format=99)
    rewrite(
        run.model_file,
        "flipped.safetensors",
        lambda tensors: tensors.update({"output.bias": tensors["output.bias"] + 1}),
    )
    names = {
        "pickled.pt": "foreign",
        "cut.safetensors": "damaged",
        "cut.onnx": "damaged",
        "other.safetensors": "foreign",
        "newer.safetensors": "newer format",
        "flipped.safetensors": "checksum",
    }
    for name, words in names.items():
        with pytest.raises(UserError, match=words):
            cnncli.load(name)
    assert not Path("ran").exists()


def test_a_stale_onnx_file_is_never_used(run):
    shutil.copytree(run, "run")
    rewrite(run.model_file, "run/model.safetensors", classes=["x", "y", "z"])
    assert cnncli.load("run").classes == ["x", "y", "z"]
    with pytest.raises(UserError, match="cnn export"):
        cnncli.load("run/model.onnx")
    assert "differs from torch by at most" in cnn("export", "--model", "run").stdout
    assert isinstance(cnncli.load("run").engine, OnnxEngine)


def test_an_export_that_differs_is_dropped_and_the_run_still_finishes(pets, monkeypatch, quick):
    trace = torch.onnx.export

    def unfaithful(graph, *arguments, **options):
        graph.network.output.bias.data[0] += 1
        trace(graph, *arguments, **options)
        graph.network.output.bias.data[0] -= 1

    monkeypatch.setattr(torch.onnx, "export", unfaithful)
    run = cnncli.train(config(pets))
    assert not run.onnx_file.exists()
    assert cnncli.load(run).predict(picture(2, 0))[0].label == "fox"
    assert "differs" in cnn("export", status=1).stderr


def test_a_bundle_predicts_with_only_its_three_libraries(run):
    cnn("export", "--model", run, "--bundle", "bundle")
    exif = Image.Exif()
    exif[274] = 6
    paths = [
        save(doubtful(0), "turned.jpg", exif=exif),
        save(np.asarray(doubtful(1))[..., 0] * np.uint16(257), "deep.tif"),
    ]
    command = sys.executable, "-c", ONLY, "predictor,numpy,PIL,onnxruntime", "predictor"
    result = process(*command, "reference.png", *(path.resolve() for path in paths), cwd="bundle")
    reference, *others = map(json.loads, result.stdout.splitlines())
    assert reference == json.loads(Path("bundle/reference.json").read_text())
    expected = probabilities(cnncli.load(run).predict(paths))
    np.testing.assert_allclose([list(line["probabilities"].values()) for line in others], expected, atol=1e-6)
    assert "exists already" in cnn("export", "--model", run, "--bundle", "bundle", status=2).stderr


def test_int8_is_measured_and_refused_when_it_loses_too_much(pets, monkeypatch, quick):
    import onnx

    run = cnncli.train(config(pets, [{"conv": 32}, {"conv": 64}, "global_pool"]))
    found = cnn_json("export", "--int8")
    assert found["int8"]["bytes"] < found["fp32"]["bytes"] / 2
    assert cnncli.evaluate(pets / "test", model=found["path"]).scores.accuracy == found["int8"]["score"] == 1

    def ruinous(content, _):
        model = onnx.load_from_string(content)
        for tensor in model.graph.initializer:
            tensor.raw_data = bytes(len(tensor.raw_data)) if "output" in tensor.name else tensor.raw_data
        return model.SerializeToString()

    monkeypatch.setattr("cnncli.nn.quantize.quantize", ruinous)
    assert "loses 66.7 points" in cnn("export", "--int8", "--model", run, "--out", "bad.onnx", status=1).stderr
    assert not Path("bad.onnx").exists()


def test_evaluate_says_when_its_images_picked_the_epoch(run):
    texts = [cnn("evaluate", "--model", run, "--split", split).stdout for split in ("val", "test")]
    assert ["picked the best epoch" in text for text in texts] == [True, False]


def test_evaluate_says_which_split_and_writes_a_row_for_each_image(run):
    found = cnn_json("evaluate", "--model", run, "--csv", "rows.csv")
    assert (found["split"], found["images"], found["skipped"]) == ("test", 18, 0)
    assert found["per_class"]["dog"].items() >= {"precision": 1, "recall": 1, "f1": 1, "support": 6}.items()
    assert [row["correct"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())] == ["1"] * 18
    text = cnn("evaluate", "--model", run, "--by-threshold", "fox").stdout
    assert all(
        words in text for words in ("95% interval", "majority baseline 33.3%", "calibration error", "--threshold fox=")
    )


def test_evaluate_matches_classes_by_name(run):
    save(picture(2, 500), "d/fox/a.png")
    assert cnn_json("evaluate", "d", "--model", run)["confusion"] == [[0, 0, 0], [0, 0, 0], [0, 0, 1]]
    save(picture(2, 501), "d/wolf/a.png")
    assert "'wolf'" in cnn("evaluate", "d", "--model", run, status=2).stderr


def test_evaluate_leads_with_the_unseen_images(run, pets):
    shutil.copytree(pets / "train", "d")
    for seed in range(9):
        save(picture(1, 900 + seed), f"d/cat/mislabelled{seed}.png")
    found = cnn_json("evaluate", "d", "--model", run)
    assert (found["images"], found["accuracy"], found["seen_in_training"]) == (18, 0.5, 81)
    assert found["including_seen"]["accuracy"] == pytest.approx(90 / 99)


def test_a_leak_between_the_users_own_splits_is_reported(quick):
    folders("d/train"), folders("d/val", count=2, first=50), folders("d/test", count=4, first=11)
    run = cnncli.train(config("d"))
    assert (run.result["test"]["images"], run.result["test"]["including_seen"]["images"]) == (6, 8)
    assert "2 images identical to a training image" in " ".join(run.result["summary"])


def test_a_command_scans_its_data_and_opens_its_model_once(run, pets, monkeypatch, quick):
    import onnxruntime

    opened, session, scandir = [], onnxruntime.InferenceSession, os.scandir
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: opened.append("model") or session(*a, **k))
    monkeypatch.setattr(os, "scandir", lambda path: opened.append(os.fspath(path)) or scandir(path))
    cnn("evaluate", pets, "--model", run, "--threshold", "cat=0.4", "--robustness", "--report", "--out", "e.html")
    assert opened.count("model") == opened.count(str(pets / "train/cat")) == 1
    cnn("train", pets, "--set", "train.epochs=1")
    assert opened.count(str(pets / "train/cat")) == 2
