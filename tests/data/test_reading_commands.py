"""What the commands make of a reading."""

import shutil
from pathlib import Path

import pytest
from helpers import cnn, cnn_json, config, folders, picture, save, written
from reading_helpers import put_table, read, summary

import cnncli


def test_check_and_preview_work_on_a_heap_and_train_refuses_it():
    for number in range(4):
        save(picture(number, number), f"heap/IMG_{number}.png")
    assert cnn_json("check", "heap")["reading"]["unlabelled"] == 4
    assert "4 images without labels" in cnn("preview", "heap").stderr
    assert "no classes" in cnn("train", "heap", status=2).stderr


@pytest.mark.parametrize("command", ["check", "init", "train"])
@pytest.mark.parametrize(("val", "words"), [(None, "only one class"), (("cat", "wolf"), "'wolf'")])
def test_check_and_init_refuse_what_train_would(command, val, words):
    folders("d/train", ("cat", "dog") if val else ("cat",), 4)
    folders("d/val", val or ("cat",), 2, first=9)
    assert words in cnn(command, "d", status=2).stderr


def test_several_sources_train_one_model_and_the_reading_is_printed_once(quick):
    folders("a", count=6), folders("b", ("cat", "fox"), 6, first=50)
    settings = config("", epochs=1, data={"path": ["a", "b"]})
    assert cnn("train", written(settings)).stderr.count("Read 3 classes (cat, dog, fox): 24 train.") == 1
    assert cnncli.load().classes == ["cat", "dog", "fox"]


def test_evaluate_reads_another_table_by_the_column_that_training_read(quick):
    for name, first in (("old", 0), ("new", 40)):
        files = [save(picture(n % 2, n), f"{name}/{n}.png").name for n in range(first, first + 24)]
        rows = ([file, "ba"[n % 2], "ab"[n % 2]] for n, file in enumerate(files))
        put_table(f"{name}/t.csv", [["file", "label", "corrected"], *rows])
    run = cnncli.train(config("old/t.csv", data={"label_column": "corrected"}, epochs=6), quiet=True)
    assert cnncli.evaluate("new/t.csv", model=run).scores.accuracy == 1


def test_predict_sorts_into_the_current_folder_and_counts_what_it_passes_over(run, pets):
    shutil.copytree(pets / "test" / "cat", "inbox")
    Path("inbox/raw.cr2").write_text("raw")
    result = cnn("predict", "inbox", "--copy-to", ".", "--model", run.path)
    assert len(result.stdout.splitlines()) == len(list(Path("cat").iterdir())) == 6
    assert "Passed over 1 picture" in result.stderr


def test_check_names_what_it_did_not_use_once_and_on_its_page():
    Path(folders("d", count=4), "folds.mat").write_text("folds")
    result = cnn("check", "d", "--no-labels")
    assert (result.stdout + result.stderr).count("Not used: folds.mat") == 1
    assert "folds.mat" in Path("runs/check.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("form", "name"), [("csv", "out.csv"), ("json", "out.jsonl")])
def test_saved_answers_give_no_labels_unless_they_are_named(run, pets, monkeypatch, form, name):
    for label, folder in (("cat", "monday"), ("dog", "friday")):
        shutil.copytree(pets / "test" / label, f"d/{folder}")
    monkeypatch.chdir("d")
    answers = cnn("predict", ".", "--model", run.path, "--format", form).stdout
    Path(name).write_text(answers, encoding="utf-8")
    assert summary(read(".")) == {"classes": ("friday", "monday"), "train": 12, "unused": [name]}
    assert summary(read(".", tables=name)) == {"classes": ("cat", "dog"), "train": 12}


def test_what_our_own_commands_leave_among_the_images_is_no_class_and_no_example(run):
    folders("d", ("cat", "dog"), 4)
    cnn("export", "--model", run.path, "--bundle", "d/service")
    shutil.copy("d/cat/0.png", "d/cat/9.png.cnn-partial")  # as a killed --copy-to leaves it
    save(picture(0, 9), "d/unsure (not the class)/9.png")
    assert summary(read()) == {"classes": ("cat", "dog"), "train": 8, "unlabelled": 1}


@pytest.mark.parametrize(
    ("names", "settings"), [(("familiar", "unfamiliar"), {}), (("cat", "dog", "unsorted"), {"labels": "folders"})]
)
def test_a_class_may_be_named_like_a_folder_of_leftovers(names, settings):
    for name in names:
        save(picture(0, len(name)), f"d/{name}/0.png")
    assert summary(read(**settings)) == {"classes": names, "train": len(names)}
