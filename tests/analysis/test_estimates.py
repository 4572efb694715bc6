"""Honest scores from end to end: related images, lineage, groups that the data names, folds and comparisons."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import BACKBONE, cnn, cnn_json, config, folders, picture, save, written
from related_helpers import relatives, scene, scene_of, shots
from scipy.stats import binomtest

import cnncli

MEMORISER = [{"conv": 8}, "pool", "flatten"]

pytestmark = pytest.mark.usefixtures("quick")


def memorise(path, epochs=6, **data):
    return cnncli.train(config(path, MEMORISER, data={"size": 32, **data}, epochs=epochs), quiet=True)


def splits_of(run):
    with run.split_file.open(encoding="utf-8", newline="") as file:
        return {Path(row["path"]).name: row["split"] for row in csv.DictReader(file)}


def as_format_1(run):
    """What the first release left: no record of the images, and five columns."""
    lines = run.split_file.read_text().splitlines()
    run.split_file.write_text("".join(",".join(line.split(",")[:5]) + "\n" for line in lines))
    (run.path / "seen.npz").unlink()


def test_random_labels_score_as_chance_and_every_place_leads_with_that_figure():
    shots("d", range(30), count=4, kind="resized")
    assert memorise("d", val=0.3, related=False).result["estimate"]["interval"][0] > 0.5
    shutil.rmtree("runs")
    text = cnn(
        "train", written(config("d", MEMORISER, data={"size": 32, "val": 0.3}, epochs=6)), "--out", "runs/r"
    ).stdout
    found = json.loads(Path("runs/r/result.json").read_text())["estimate"]
    assert found["interval"][0] < 0.5 < found["interval"][1]
    assert (found["source"], found["groups"]) == ("val", 8)
    assert cnn_json("runs")["runs"][0]["estimate"] == found
    page = Path("runs/r/report.html").read_text(encoding="utf-8").partition("<body>")[2]
    for shown in (text, page, cnn("runs").stdout):
        assert re.search(r"\d+\.\d%", shown)[0] == f"{found['accuracy']:.1%}"
        assert found["qualifiers"]
        assert all(qualifier in shown for qualifier in found["qualifiers"])


def test_the_users_own_test_split_is_scored_without_relatives_and_copies():
    shots("d/train", range(16), count=2), shots("d/test", range(40, 46), count=1), folders("d/val", "ab", 2)
    save(relatives("mirrored", 2, 2)[1], "d/test/a/2_mirrored.png")
    save(relatives("cropped", 3, 2)[1], "d/test/b/3_cropped.png")
    save(scene(40).resize((50, 50)), "d/test/a/40_small.png")
    run = memorise("d", epochs=1)
    shutil.rmtree("d/train")  # the run alone remembers
    shutil.copytree("d/test", "e")
    save(scene(60), "e/a/60_new.png")
    for found, images in (
        (run.result["test"], 6),
        (cnn_json("evaluate", "--model", run), 6),
        (cnn_json("evaluate", "e", "--model", run), 7),
    ):
        assert (found["images"], found["related_to_training"], found["copies"]) == (images, 2, 1)
        assert found["including_seen"]["images"] == images + 3
        assert "2 images related to a training image" in found["qualifiers"][0]
    assert cnn_json("evaluate", "e", "--model", run, "--set", "data.related=false")["images"] == 10


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_model_remembers_what_its_deleted_ancestors_saw(is_format_1):
    run = memorise(shots("first", range(12), count=1), epochs=1, val=0)
    if is_format_1:
        as_format_1(run)
    for name, first in (("second", 20), ("third", 40)):
        parent, run = run, cnncli.train(shots(name, range(first, first + 12), count=1), start_from=run, quiet=True)
        shutil.rmtree(parent)
    run = cnncli.train(resume=run, overrides={"train.epochs": 2}, quiet=True)
    found = cnn_json("evaluate", "first", "--model", run)
    assert (found["seen_in_training"], "trained on all" in found["qualifiers"][0]) == (12, True)
    save(relatives("turned", 0, 2)[1], "later/a/turned.png")
    assert cnn_json("evaluate", "later", "--model", run)["related_to_training"] == (not is_format_1)
    shots("first", range(60, 66), count=1)
    again = cnncli.train("first", start_from=run, overrides={"data.val": 0.2}, quiet=True)
    assert min(scene_of(name) for name, split in splits_of(again).items() if split == "val") >= 60


def test_a_run_that_parted_related_images_keeps_its_splits_and_stops_counting_them():
    old = memorise(shots("d", range(12)), epochs=1, val=0.3, related=False)
    before = splits_of(old)
    as_format_1(old)
    old.config_file.write_text(re.sub(r".*related:.*\n", "", old.config_file.read_text()))
    grown = cnncli.train("d", start_from=old, quiet=True)
    resumed = cnncli.train(resume=old, overrides={"train.epochs": 2}, quiet=True)
    trained = {scene_of(name) for name, split in before.items() if split == "train"}
    leaked = sum(scene_of(name) in trained for name, split in before.items() if split == "val")
    for run in (grown, resumed):
        assert splits_of(run) == before
        assert run.result["val"]["related_to_training"] == leaked > 0


def patients(name, first, count, split=lambda patient, scan: "train"):
    rows = ["file,label,patient,split"]
    for patient in range(first, first + count):
        for scan in range(3):
            save(picture(patient % 2, 10 * patient + scan), f"scans/{patient}-{scan}.png")
            rows.append(f"scans/{patient}-{scan}.png,{('cat', 'dog')[patient % 2]},p{patient},{split(patient, scan)}")
    return written("\n".join(rows), name)


def test_patients_are_scored_one_by_one_and_those_that_span_splits_are_reported():
    table = patients("t.csv", 0, 14, lambda patient, scan: "test" if patient > 9 or patient + scan == 0 else "train")
    (leak,) = cnncli.check(table, labels=False).findings
    assert (leak.kind, leak.detail, leak.leave_out) == ("leak", "the group p0 in test and train", [])
    run = cnncli.train(config(table, data={"val": 0}), quiet=True)
    found = cnn_json("evaluate", "--model", run, "--report")
    assert (found["images"], found["groups"], found["related_to_training"]) == (12, 4, 1)
    assert found["per_group"]["p11"] == {"images": 3, "accuracy": 1, "label": "dog", "predicted": "dog"}
    assert (found["by_group"]["images"], found["by_group"]["accuracy"]) == (4, 1)
    assert all(
        "p11" in text for text in (cnn("evaluate", "--model", run).stdout, Path(found["report"]).read_text("utf-8"))
    )


def test_only_labels_drawn_at_random_are_held_out_and_scored():
    origins = {path: ("random", "chosen", "model")[int(path.stem) % 3] for path in folders("d", count=18).glob("*/*")}
    rows = [f"{path.as_posix()},{path.parent.name},{origin}" for path, origin in origins.items()]
    run = cnncli.train(config(written("\n".join(["file,label,origin", *rows]), "labels.csv"), data={"val": 0.5}))
    assert {int(Path(name).stem) % 3 for name, split in splits_of(run).items() if split == "val"} == {0}
    for found in (run.result["estimate"], cnn_json("evaluate", "--model", run)):
        assert found["images"] == 6
        assert "flattered" in " ".join(found["qualifiers"])


def test_check_takes_a_heap_and_refuses_what_training_would():
    shutil.copy(save(scene(0), "heap/first.png"), save(scene(1), "heap/second.png").with_name("again.png"))
    found = cnn_json("check", "heap")
    assert ([f["kind"] for f in found["findings"]], found["reading"]["unlabelled"]) == (["duplicate"], 3)
    folders("d/train", count=2), folders("d/val", ("cat", "wolf"), 1, first=9)
    assert "wolf" in cnn("check", "d", "--no-labels", status=2).stderr


def test_check_shows_groups_of_related_images():
    found = cnn_json("check", shots("d", range(10), kind="turned"), "--no-labels")
    assert sorted([scene_of(path) for path in group] for group in found["related"]) == [[n] * 3 for n in range(10)]
    assert "30 related images form 10 groups" in Path(found["page"]).read_text(encoding="utf-8")


def test_the_exclude_list_spares_a_rare_class(monkeypatch):
    folders("d", ("common", "rare"), (70, 13))
    monkeypatch.setattr("cnncli.analysis.suspects.suspect_labels", lambda *_: [(row, "odd") for row in (0, 70, 71, 72)])
    found = cnncli.check("d")
    assert sum(finding.kind == "wrong_label" for finding in found.findings) == 4
    assert [Path(line).parent.name for line in found.exclude_list().splitlines() if line[0] != "#"] == ["common"]


def test_folds_pool_their_answers_into_one_interval():
    found = cnncli.cross_validate(config(shots("d", range(12), kind="cropped"), epochs=1), 3)
    estimate = json.loads((found.path / "result.json").read_text())["estimate"]
    assert (estimate["images"], estimate["groups"], estimate["source"]) == (36, 12, "out_of_fold")
    assert estimate["accuracy"] == pytest.approx(sum(fold["accuracy"] * fold["images"] for fold in found.folds) / 36)
    assert cnn_json("runs")["runs"][0]["estimate"] == estimate


def test_compare_pairs_the_answers_on_images_that_neither_model_saw(run, pets):
    folders("swapped", ("dog", "cat", "fox"), 10, first=200)
    shutil.copy(pets / "test/fox/100.png", "swapped/fox/leaked.png")
    other = cnncli.train(config("swapped", data={"val": 0}, epochs=5), quiet=True)
    for data in ([], [pets / "test"]):
        found = cnn_json("compare", run, other, *data)
        assert (found["images"], found["a"]["accuracy"], found["only_a_right"]) == (17, 1, 12)
        assert found["interval"][0] < found["difference"] == pytest.approx(-12 / 17)
        assert found["p_value"] == pytest.approx(binomtest(0, 12).pvalue)
        assert {(each["a"], each["b"]) for each in found["disagreements"]} == {("cat", "dog"), ("dog", "cat")}
    assert f"{run} is better" in cnn("compare", run, other).stdout
    assert "no clear difference" in cnn("compare", run, run).stdout
    assert "new to both" in cnn("compare", run, other, "swapped", status=2).stderr
    assert np.isclose(cnncli.compare(other, run).difference.value, 12 / 17)


def test_heads_without_a_test_split_are_compared_by_their_out_of_fold_answers(backbone_weights):
    shots("d", range(16), count=2, kind="cropped")
    values = {"data": {"path": "d", "size": 32}, "model": [{"pretrained": BACKBONE}], "train": {"finetune": "frozen"}}
    runs = [cnncli.train(values, overrides={"train.seed": seed}, quiet=True) for seed in range(2)]
    found = cnn_json("compare", *runs)
    assert [run.result["estimate"]["source"] for run in runs] == ["out_of_fold"] * 2
    assert 24 <= found["images"] == 2 * found["groups"]
    assert found["a"]["interval"][0] < 0.5 < found["a"]["interval"][1]  # the model itself knows them all by heart
    assert cnn_json("evaluate", "--model", runs[0])["accuracy"] == runs[0].result["val"]["accuracy"]


def test_results_show_briefly_and_as_escaped_tables_in_notebooks(run):
    checkup = cnncli.check(folders("d", ("a&b", "c"), 3), labels=False)
    for result in (cnncli.evaluate(model=run), checkup, cnncli.compare(run, run)):
        assert len(repr(result)) < 400
        assert "<table>" in result._repr_html_()
    assert "a&amp;b" in checkup._repr_html_()
