"""What the commands print, and which calls they refuse."""

import csv
import io
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from helpers import cnn, cnn_json, config, folders, picture, save, tree, written

import cnncli
from cnncli import UserError
from cnncli.support import progress

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def desk(run, pets):
    """A folder as a user has it: a run, its config, a photo, and the model's files on their own."""
    shutil.copytree(run.path, "runs/pets")
    written(config(pets))
    save(picture(1, 500), "dog.png")
    Path("alone").mkdir()
    Path("empty").mkdir()
    shutil.copy(run.onnx_file, "alone")
    shutil.copy(run.model_file, "weights.safetensors")
    Path("labels.csv").write_text("file,label\ndog.png,dog\n")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train", "Name a"),
        ("train dog.png", "neither a folder nor"),
        ("train alon", "Did you mean 'alone'"),
        ("train config.yaml --set data.val=nowhere", "or a share such as 0.1"),
        ("train config.yaml --set data.path=null", "`path` is required"),
        ("train config.yaml --set data.group=folder", "no class has sub-folders"),
        ("train config.yaml --set data.size.height=3", "is one value"),
        ("train config.yaml --device tpu", "Unknown device"),
        ("train config.yaml --folds 2 --processes 2", "in one process"),
        ("train config.yaml --folds 200", "too few distinct images"),
        ("train config.yaml --from empty", "--from needs a run"),
        ("train config.yaml --set 'model=[flatten, {output: sigmoid}]'", "softmax"),
        ("train config.yaml --set 'model=[flatten, {output: softmax}]' --set data.task=multi", "picks one class"),
        ("train config.yaml --set 'model=[flatten, batchnorm]' --set train.batch_size=1", "for batch norm"),
        ("train --resume runs/pets --out elsewhere", "own folder"),
        ("train --resume runs/pets --set train.lr=0.5", "need more train.epochs"),
        ("sweep config.yaml --set data.val=0", "needs validation images"),
        ("summary config.yaml --classes 1", "two classes"),
        ("predict empty", "no images in"),
        ("predict dog.png --model nowhere", "does not exist"),
        ("predict dog.png --model empty", "no model in"),
        ("predict dog.png --model alone --device cuda", "runs on the CPU"),
        ("predict dog.png --threshold 0.5", "CLASS=P"),
        ("predict dog.png --threshold dog=95", "from 0 to 1"),
        ("evaluate --split dev2", "train, val or test"),
        ("evaluate --by-threshold dgo", "no class 'dgo'"),
        ("evaluate --out scores.csv", "use --csv"),
        ("evaluate --set data.label_column=kind", "none is given"),
        ("evaluate --model alone", "cnn evaluate DATA"),
        ("evaluate labels.csv --set train.lr=1", "only the data keys"),
        ("evaluate labels.csv --split test", "has no test split"),
        ("evaluate labels.csv --csv labels.csv", "exists already"),
        ("export --max-drop 2", "--int8 only"),
        ("export --out model.pt", "must end in .onnx"),
        ("export --out a.onnx --bundle service", "takes no --out"),
        ("export --int8 --out runs/pets/model.onnx", "another name"),
        ("export --int8 --model weights.safetensors", "needs the model's run"),
        ("export --model weights.safetensors", "Name some in --images"),
        ("explain dog.png --model alone", "ONNX file is not enough"),
        ("explain dog.png --class wolf", "no class 'wolf'"),
        ("explain dog.png --out dog.png", "would overwrite dog.png"),
        ("explain dog.png --out heat.txt", "must end in .png"),
        ("similar dog.png --model weights.safetensors", "split.csv"),
        ("check alone --out labels.csv", "must end in .html"),
        ("evaluate --csv .", "not a file"),
        ("evaluate --model runs/pets --model alone", "cnn compare"),
        ("runs nowhere", "not a folder"),
    ],
)
def test_a_wrong_call_names_its_cause_and_changes_no_file(desk, command, words):
    before = tree()
    assert words in cnn(*shlex.split(command), status=2).stderr
    assert tree() == before


def test_the_api_refuses_what_the_options_ranges_refuse(run, pets):
    with pytest.raises(UserError, match="batch size"):
        cnncli.load(run).predict(picture(0, 0), batch_size=0)
    with pytest.raises(UserError, match="Name the threshold's class"):
        cnncli.load(run).predict(picture(0, 0), thresholds=0.5)
    with pytest.raises(UserError, match="at least 2"):
        cnncli.cross_validate(config(pets), 1)


def test_text_says_what_json_says(desk, run):
    explained = cnn_json("explain", "dog.png")
    assert f"dog.png: dog {explained['confidence']:.1%}" in cnn("explain", "dog.png").stdout
    nearest = [neighbour["path"] for neighbour in cnn_json("similar", "dog.png")["similar"]]
    assert [line.split()[-1] for line in cnn("similar", "dog.png").stdout.splitlines()[1:-1]] == nearest
    assert cnn_json("cache")["path"] in cnn("cache").stdout
    assert "no runs" in cnn("runs", "empty").stdout
    assert cnn_json("init", folders("photos"), "--scratch", "--out", "new.yaml") == {"config": "new.yaml"}
    rows = [line.split() for line in cnn("export", "--int8", "--max-drop", 100).stdout.splitlines()]
    assert [row[-1] for row in rows if row[0] == "fp32"] == [f"{run.result['val']['accuracy']:.1%}"]


def test_folds_as_text_give_each_fold_and_their_mean(desk):
    rows = [line.split() for line in cnn("train", "config.yaml", "--folds", 2).stdout.splitlines()[1:4]]
    assert [row[:2] for row in rows[:2]] == [["1", "45"], ["2", "45"]]
    one, other, mean = (float(row[-1].rstrip("%")) for row in rows)
    assert mean == pytest.approx((one + other) / 2, abs=0.11)


def test_check_as_text_and_csv_name_the_same_files():
    shutil.copy(folders("photos") / "cat/0.png", "photos/dog/stray.png")
    rows = list(csv.DictReader(io.StringIO(cnn("check", "photos", "--no-labels", "--format", "csv").stdout)))
    assert [(row["kind"], Path(row["path"]).name) for row in rows] == [("conflict", "0.png"), ("conflict", "stray.png")]
    text = cnn("check", "photos", "--no-labels").stdout
    assert all(row["path"] in text for row in rows)


def test_multi_label_answers_in_every_form():
    labels = ["red", "green", ""]
    rows = [f"{save(picture(n % 3, n), f'{n}.png')},{labels[n % 3]}" for n in range(60)]
    Path("labels.csv").write_text("\n".join(["file,labels", *rows]))
    cnncli.train(config("labels.csv", data={"task": "multi"}, epochs=6, balance="sample"))
    Path("broken.png").touch()
    red, none, broken = cnn("predict", "0.png", "2.png", "broken.png", "--copy-to", "out", status=3).stdout.splitlines()
    assert red.startswith("0.png: red ")
    assert (none, broken) == ("2.png: no label", "broken.png: unreadable (the file is empty)")
    assert {path.as_posix() for path in Path("out").glob("*/*")} == {"out/red/0.png", "out/no label/2.png"}
    assert cnn_json("predict", "2.png", "--threshold", 0)["labels"] == ["green", "red"]
    assert "no one confidence" in cnn("predict", "0.png", "--min-confidence", 0.5, status=2).stderr
    assert "without flips" in cnn("predict", "0.png", "--tta").stderr
    cnn("evaluate", "--csv", "rows.csv")
    for row in csv.DictReader(Path("rows.csv").read_text("utf-8-sig").splitlines()):
        assert row["label"] == row["predicted"] == labels[int(Path(row["path"]).stem) % 3]


def test_commands_notice_images_that_changed_or_went_since_training():
    run = cnncli.train(config(photos := folders("photos")))
    lines = list(csv.DictReader(run.split_file.read_text("utf-8-sig").splitlines()))
    held_out, trained = ([line["path"] for line in lines if line["split"] == name] for name in ("val", "train"))
    assert cnn_json("evaluate", photos, "--split", "val")["images"] == len(held_out)
    save(picture(0, 900), held_out[0])
    assert "1 file changed" in cnn("evaluate").stderr
    Path(trained[0]).unlink()
    assert "Passing over 1 training image" in cnn("similar", trained[1]).stderr
    shutil.rmtree(photos)
    assert "If they moved" in cnn("evaluate", status=2).stderr
    assert "gone or changed" in cnn("similar", save(picture(0, 0), "new.png"), status=2).stderr


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(monkeypatch):
    def shown(is_terminal):
        monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
        stream.isatty = lambda: is_terminal
        with progress.reporting(), progress.Progress("Work", 10, delay=0) as work:
            work.started -= 1
            work.advance(4, "loss 0.5")
        return stream.getvalue()

    monkeypatch.setattr(progress, "_PLAIN_LINE_SECONDS", -1)
    assert "\rWork:" in shown(True)
    assert shown(False).startswith("Work: 4 images of 10, 2 s left")
