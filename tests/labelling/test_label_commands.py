"""`cnn label --next`, `cnn similar --in`, and `cnn train` on the label file."""

import csv
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from helpers import BACKBONE, cnn, cnn_json, config, folders, picture, process, save
from labelling_helpers import KINDS, answer_truly, heap, make_ready, play, rows_of, session_on, truth

import cnncli
from cnncli.config.data import Data
from cnncli.data.sources import scan
from cnncli.labelling.filling import fill
from cnncli.labelling.opening import open_session, train_command
from cnncli.labelling.records import Answer


def opened(path="photos", **settings):
    return open_session(Data(path=str(Path(path).absolute()), **settings), Path("labels.csv"))


def test_an_archive_is_not_labelled_by_paths_into_the_cache():
    shutil.make_archive("set", "zip", folders("d"))
    assert "Unpack the data first" in cnn("label", "set.zip", "--next", 1, status=2).stderr


def test_next_gives_the_pages_choice_from_a_file_typed_by_hand(backbone_weights):
    heap(12, on_disk=True)
    Path("photos/copy_cat.png").write_bytes(Path("photos/3_cat.png").read_bytes())
    Path("photos/broken.png").write_text("no picture")
    Path("labels.csv").write_text(typed := "file,label\nphotos/0_cat.png,cat\nphotos/1_dog.png,dog\n")
    names = [Path(path).name for path in cnn_json("label", "photos", "--next", 50)["paths"]]
    assert len(set(names)) == 11 and names[-1] in ("3_cat.png", "copy_cat.png")
    assert not {"0_cat.png", "1_dog.png", "broken.png"} & set(names)
    assert Path("labels.csv").read_text() == typed

    # With the features in the cache, choosing needs neither torch nor the server's libraries.
    script = "import cnncli, sys; cnncli.next_to_label('photos', 5); print(*sys.modules)"
    modules = set(process(sys.executable, "-c", script, text=True, check=True).stdout.split())
    assert not {"torch", "fastapi", "uvicorn"} & modules

    rows = list(csv.DictReader(cnn("label", "photos", "--next", 5, "--format", "csv").stdout.splitlines()))
    fill(session := opened())
    cards = session.next(5).cards
    assert [(row["file"], row["origin"] == "random") for row in rows] == [(c.name, c.is_random) for c in cards]

    found = cnn_json("similar", "photos/3_cat.png", "--in", "photos", "--top", 3)
    assert {Path(each["path"]).name for each in found["similar"][:2]} == {"3_cat.png", "copy_cat.png"}
    assert found["similar"][2]["similarity"] < found["similar"][1]["similarity"] == pytest.approx(1, abs=0.01)
    assert Path(found["picture"]).exists()


def test_next_says_that_it_passed_over_unreadable_images(backbone_weights):
    Path("photos").mkdir()
    Path("photos/broken.png").write_text("no picture")
    result = cnn("label", "photos", "--next", 1)
    assert not result.stdout and "1 image could not be read" in result.stderr


def test_similar_searches_a_folder_with_a_trained_model_too(run):
    heap(9, on_disk=True)
    nearest = cnncli.similar(picture(1, 99), model=run, folder="photos", top=3).nearest
    assert [truth(each.path) for each in nearest] == ["dog"] * 3


def test_training_on_the_file_learns_from_all_labels_and_scores_only_the_random_share(quick):
    heap(240, on_disk=True)
    make_ready(session := opened())
    play(session, 4, 30).accept(0.8)
    rows = rows_of()
    assert {row["origin"] for row in rows.values()} == {"random", "chosen", "model"}
    assert train_command(session) == "cnn train labels.csv"
    run = cnncli.train(config("labels.csv", epochs=1), out="run", device="cpu", quiet=True)
    with Path(run, "split.csv").open(newline="") as lines:
        splits = {f"photos/{Path(line['path']).name}": line["split"] for line in csv.DictReader(lines)}
    assert splits.keys() == rows.keys()
    assert {rows[name]["origin"] for name, split in splits.items() if split != "train"} == {"random"}


def test_training_reads_odd_names_and_lists_as_the_page_meant_them():
    session = session_on(heap(12, ["=a, b", "bar", "-1", "=a, b+-1"], on_disk=True))
    session.ledger.allow_several(True)
    answer_truly(session, session.next(12).cards)
    session.ledger.rename_class("bar", "n|a")  # which Windows allows in no file's name
    read = {sample.path: set(sample.labels) for sample in scan(Data(path=str(Path("labels.csv").absolute()))).labelled}
    assert read == {path: set(label.classes) for path, label in session.ledger.file.labels.items()}


def test_the_label_file_may_lie_among_the_photos_or_be_the_data():
    heap(9, on_disk=True)
    Path("labels.csv").write_text("file,label\nphotos/0_cat.png,cat\nphotos/1_dog.png,\n")
    assert [(s.status().images, s.status().by_people) for s in (opened("."), opened("labels.csv"))] == [(9, 1), (2, 1)]


def test_folder_names_that_were_once_ignored_stay_ignored():
    folders("photos", ("rome", "oslo"), 3)
    assert train_command(opened()) == "cnn train photos"
    first = opened(labels="none", task="multi", bands=1)
    first.answer([Answer(card.id, (first.ledger.add_class("cat"),)) for card in first.next(2).cards])
    assert shlex.split(train_command(first))[2:] == ["labels.csv", "--set", "data.bands=1", "--set", "data.task=multi"]
    assert opened().status().by_people == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["photos"], "labels of other images, such as others/0.png"),
        (["photos", "--labels", "table.csv"], "table.csv is not a label file"),
        (["photos", "--labels", "photos/0_cat.png"], "CSV file"),
        (["nowhere"], "does not exist"),
    ],
)
def test_mistakes_are_refused_and_change_no_file(words, message):
    heap(3, KINDS, on_disk=True)
    save(picture(0, 0), "others/0.png")
    Path("labels.csv").write_text("file,label\nothers/0.png,cat\n")
    Path("table.csv").write_text("image,kind\nphotos/0_cat.png,cat\n")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert message in cnn("label", *words, "--next", 1, status=2).stderr
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_the_models_labels_do_not_reach_the_out_of_fold_estimate(backbone_weights, quick):
    samples = heap(60, on_disk=True)

    def estimate(name, model_label):
        people = [f"{s.path},{truth(s.path)},random\n" for s in samples[:24]]
        Path(name).write_text(
            "".join(["file,label,origin\n", *people, *(f"{s.path},{model_label(s)},model\n" for s in samples[24:])])
        )
        backbone = [{"pretrained": {"name": BACKBONE, "blocks": "auto", "pooling": "auto"}}]
        run = cnncli.train({"data": {"path": name, "size": 32}, "model": backbone, "train": {"epochs": 0}}, quiet=True)
        return json.loads(Path(run, "result.json").read_text())["estimate"]

    right, wrong = estimate("right.csv", lambda s: truth(s.path)), estimate("wrong.csv", lambda _: "cat")
    assert right == wrong and (right["source"], right["images"]) == ("out_of_fold", 24)
