"""Several sources, archives, groups, reading as training did, and the account of what was read."""

import json
import logging
import os
import random
import zipfile
from pathlib import Path

import pytest
from reading_helpers import FRUIT, advice, fruit, labels_of, png, put, put_classes, put_table, read, summary

from cnncli import UserError
from cnncli.data.origins import Origin
from cnncli.data.reading import TableSettings
from cnncli.data.tree import find_images


def table(header, row, count=12, file="d/labels.csv"):
    return put_table(file, [header, *([put(f"d/{n}.png").name, *row(n)] for n in range(count))])


def test_the_reading_is_logged_in_three_lines(caplog):
    put_classes("d/train"), put_classes("d/test", 1), put("d/train/fig/raw.NEF", "raw"), put("d/folds.mat", "")
    with caplog.at_level(logging.INFO, "cnncli"):
        reading = read().reading
    assert "\n".join(caplog.messages).splitlines() == reading.lines()
    assert reading.lines() == [
        "Read 3 classes (fig, lime, plum): 12 train, 3 test.",
        "Labels from the folders; splits from the folders.",
        "Not used: folds.mat; 1 picture in a format that is not read (.nef).",
    ]
    assert reading.to_json() == {
        "task": "single",
        "classes": list(FRUIT),
        "splits": {"train": 12, "val": 0, "test": 3},
        "unlabelled": 0,
        "groups": 0,
        "unused": [os.path.abspath("d/folds.mat")],
    }


@pytest.mark.parametrize("name", ["IMG_{}.jpg", "DCIM/10{}CANON/a.jpg", "2024-05-0{}/a.jpg", "patient{}/a.jpg"])
def test_a_heap_has_no_labels(name):
    for number in range(4):
        put(f"d/{name.format(number)}")
    assert summary(read()) == {"unlabelled": 4}


def test_unsure_is_no_class_and_runs_is_one(monkeypatch):
    put_classes("d", classes=("runs", "walks", "unsure"))
    monkeypatch.chdir("d")
    assert summary(read(".")) == {"classes": ("runs", "walks"), "train": 8, "unlabelled": 4}


def test_several_sources_are_pooled_and_keep_their_splits():
    put_classes("a"), put_classes("b", 2, ("fig", "pear")), put_classes("test", 1)
    table(["file", "label"], lambda n: [fruit(n)], 3)
    expected = {"classes": ("fig", "lime", "pear", "plum"), "train": 19, "test": 3}
    assert summary(read(["a", "b", "d/labels.csv", "test", "a"])) == expected
    put("other.csv", "file,label\na/fig/0.png,plum\na/fig/1.png,fig")
    with pytest.raises(UserError, match="different labels"):
        read(["a", "other.csv"])


def test_class_folders_may_be_named_one_by_one():
    put_classes("d")
    assert labels_of(read(sorted(Path("d").iterdir()))) == labels_of(read())
    assert summary(read(["d/fig", "d/lime"], labels="none")) == {"unlabelled": 8}


def test_a_label_file_that_is_yet_to_be_filled_takes_no_labels_from_folders():
    put_classes("d")
    assert summary(read(put("labels.csv", "file,label\nd/fig/0.png,\nd/lime/0.png,"))) == {"unlabelled": 2}


def test_a_named_table_names_the_tables_and_images_that_it_leaves_aside():
    table(["file", "label"], lambda n: [fruit(n)], 12, "d/test.csv")
    manifest = read(table(["file", "label"], lambda n: [fruit(n)], 9, "d/train.csv"))
    assert summary(manifest) == {"classes": FRUIT, "train": 9, "unused": ["test.csv"]}
    assert "3 images in the same folders" in manifest.reading.lines()[-1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no rows"),
        ("file,label\nx.png,a\ny.png,b", "holds none of them"),
        ("file,label\n0.jpg,a\n1.jpg,b", "another extension"),
        ("file,label\nold/0.png,a\nold/1.png,b", "in other folders"),
        ("file,label\nhttps://example.org/x.png,a\nhttps://example.org/y.png,b", "nothing is downloaded"),
        ("name,label\nann,a\nbob,b", "no column of file names"),
    ],
)
def test_a_table_whose_images_are_not_found_names_the_cause(text, cause):
    put("d/0.png"), put("d/1.png")
    with pytest.raises(UserError, match=cause):
        read(put("d/t.csv", text))


def test_evaluation_reads_the_column_that_training_read():
    file = table(["file", "label", "corrected"], lambda n: [fruit(n), fruit(n + (n < 2))])
    trained = read(file, advice(file)[1]).table
    assert trained == TableSettings("file", "corrected", None, is_given=True)
    assert labels_of(read(file, known=FRUIT, trained=trained))["d/0.png"] == ("train", "lime")
    file = table(["file", "label"], lambda n: [fruit(n)])
    assert advice(file, known=FRUIT, trained=trained) == ["data.label_column=label"]
    assert len(read(file, known=FRUIT, trained=trained, label_column="label").labelled) == 12
    assert len(read(file, known=FRUIT, trained=TableSettings("file", "species")).labelled) == 12


def test_a_label_whose_column_a_table_lacks_is_uncertain():
    file = table(["file", "fig"], lambda n: [n % 2], 2)
    samples = read(file, known=FRUIT, task="multi").samples
    assert [(sample.labels, sample.uncertain) for sample in samples] == [((), FRUIT[1:]), (("fig",), FRUIT[1:])]


def test_the_label_file_of_cnn_label_is_taken_literally():
    cells = [("red, ripe", "random"), ("N/A", "chosen"), ("'=x", "model"), ("", "unusable"), ("", ""), ("a b", "")]
    rows = ([f"../{put(f'photos/day/{n}.png').as_posix()}", *pair, "yes"] for n, pair in enumerate(cells))
    manifest = read(put_table("work/labels.csv", [["file", "label", "origin", "checked"], *rows]))
    assert [(*sample.labels, sample.origin) for sample in manifest.labelled] == [
        ("red, ripe", Origin.RANDOM),
        ("N/A", Origin.CHOSEN),
        ("=x", Origin.MODEL),
        ("a b", Origin.GIVEN),
    ]
    assert (manifest.multi_label, manifest.reading.unlabelled) == (False, 1)


@pytest.mark.parametrize(
    ("title", "value", "groups"),
    [
        ("Patient No", lambda n: n // 4, 12),
        ("video_id", lambda n: f"v{n // 6}", 8),
        ("plant", lambda n: f"P-{n // 2:03}", 24),
        ("age", lambda n: 30 + n // 2, 0),
        ("annotator_id", lambda n: n // 4, 0),
        ("study_id", lambda n: n, 0),
    ],
)
def test_a_column_that_repeats_like_an_identity_gives_groups(title, value, groups):
    table(["file", "label", title], lambda n: [fruit(n), value(n)], 48)
    assert read().reading.groups == groups


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        (lambda n: f"{fruit(n)}/patient{n // 6}_{n}.png", 4),
        (lambda n: f"{fruit(n)}/walk{n // 6}_frame_{n}.png", 12),
        (lambda n: f"person{n % 3}/{n}.png", 0),
        (lambda n: f"{fruit(n)}/{n % 3}_{n // 3}.png", 0),
        (lambda n: f"{fruit(n)}/2024010{n // 6}_1200{n:02}.png", 0),
    ],
)
def test_names_give_groups_unless_those_are_the_classes_or_dates(name, groups):
    for number in range(24):
        put(f"d/{name(number)}")
    assert read().reading.groups == groups


@pytest.mark.parametrize(("patients", "groups"), [(4, 4), (1, 0)])
def test_the_dicom_patient_is_the_group_as_a_hash(patients, groups):
    from pydicom import Dataset, uid

    for number in range(12):
        file = Dataset()
        file.PatientID, file.SOPClassUID, file.SOPInstanceUID = f"Jo{number % patients}", uid.CTImageStorage, "1.2"
        file.save_as(put(f"d/{fruit(number)}/{number}.dcm"), implicit_vr=True, enforce_file_format=True)
    manifest = read()
    assert manifest.reading.groups == groups
    assert not any("jo" in (sample.group or "").lower() for sample in manifest.samples)


def put_parquet(path, labels, names=FRUIT):
    import pyarrow as pa
    import pyarrow.parquet as pq

    features = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    rows = pa.Table.from_pylist([{"image": {"bytes": png()}, "label": label} for label in labels])
    pq.write_table(rows.replace_schema_metadata(features), put(path), compression="none")
    return Path(path)


def test_a_relabelled_archive_of_the_same_size_and_date_gives_its_new_labels():
    before = put_parquet("set.parquet", [0, 1]).stat()
    assert [sample.labels for sample in read("set.parquet").samples] == [("fig",), ("lime",)]
    os.utime(put_parquet("set.parquet", [1, 0]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Path("set.parquet").stat().st_size == before.st_size
    assert [sample.labels for sample in read("set.parquet").samples] == [("lime",), ("fig",)]


def test_a_class_name_in_an_archive_is_taken_literally():
    names = ["crane", "crane, Grus grus", "N/A"]
    assert summary(read(put_parquet("set.parquet", [0, 1, 2, -1], names))) == {
        "classes": tuple(sorted(names)),
        "train": 3,
        "unlabelled": 1,
    }


def test_a_test_split_is_only_trained_on_where_it_is_all_the_data():
    assert summary(read(table(["file", "label"], lambda n: [fruit(n)], 6, "d/test.csv")))["train"] == 6
    put("e/train/0.png"), put_classes("e/test")
    assert summary(read("e")) == {"classes": FRUIT, "test": 12, "unlabelled": 1}


def test_a_parquet_label_past_its_names():
    with pytest.raises(UserError, match="the label 7, but names only 3"):
        read(put_parquet("set.parquet", [0, 7]))


def test_hugging_face_configs_are_not_merged_and_a_holdout_is_not_trained_on():
    for config, count in (("small", 1), ("large", 2)):
        for split in ("train", "holdout", "extra"):
            put_parquet(f"d/{config}/{split}-00000-of-00001.parquet", [0, 1, 2] * count, [*FRUIT, config, split])
    found = [summary(read("d", setting)) for setting in advice()]
    assert [(each["train"], each["test"], len(each["unused"])) for each in found] == [(6, 6, 4), (3, 3, 4)]


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot make such paths")
def test_folders_far_too_deep():
    put("d/" + "a/" * 150 + "0.png")
    for attempt in (read, lambda: list(find_images(["d"]))):
        with pytest.raises(UserError, match="more than 100 deep"):
            attempt()


@pytest.mark.parametrize(("inbox", "target"), [("in", "."), ("in", "in/sorted"), ("in/*.png", "."), ("in", "in")])
def test_images_are_found_once_wherever_their_copies_go(inbox, target, caplog):
    put("in/0.png"), put("in/1.png"), put("in/2.png.cr2", "raw"), Path("in/sorted").mkdir()
    found = []
    for path in find_images([inbox], skip=target):
        found.append(Path(path).name)
        put(f"{target}/{'sorted' if target == 'in' else 'fig'}/{found[-1]}")
    assert found == ["0.png", "1.png"]
    assert ("Passed over 1 picture" in caplog.text) == (inbox == "in")


NAMES = ["fig", "Lime leaf", "crème", "x-ray", "7", "no", "test tube", "runs", "a.b", "None"]
SPLIT_WORDS = [("train", "val", "test"), ("Training", "Validation", "Testing"), ("train", "dev", "holdout")]


def write_at_random(root, choose):
    """Write one labelled set in some layout, and give the split and label of each of its files."""
    classes, splits = choose.sample(NAMES, choose.randint(2, 4)), choose.choice([1, 3])
    words = choose.choice(SPLIT_WORDS)
    rows = [
        (n, n // 12, classes[choose.randrange(len(classes)) if n % 12 > 7 else n % len(classes)])
        for n in range(12 * splits)
    ]
    has_table, split_by = choose.random() < 0.8, choose.choice(["folder", "column", "file", "table in folder"])
    in_folders = splits > 1 and (not has_table or "folder" in split_by)
    store = choose.choice(["", "images/", "site{site}/", "{label}/"]) if has_table else "{label}/"
    stem = choose.choice(["{}", "{:04}", "IMG_{}", "a b{}"])
    files = {}
    for n, split, label in rows:
        number = n % 12 if in_folders and split_by != "folder" else n  # namesakes, where something tells them apart
        name = f"{words[split]}/" * in_folders + f"{store.format(site=n % 2, label=label)}{stem.format(number)}.png"
        files[n] = put(root / name).relative_to(root).as_posix()
    if has_table:
        write_tables(root, choose, rows, files, classes, words, split_by if splits > 1 else "none")
    return {str((root / files[n]).absolute()): (("train", "val", "test")[split], label) for n, split, label in rows}


def write_tables(root, choose, rows, files, classes, words, split_by):
    form, spelling = choose.choice([",", ";", "\t", "jsonl"]), choose.choice(["path", "name", "stem", "windows"])
    is_one_hot, (yes, no) = choose.random() < 0.3, choose.choice([(1, 0), ("1.0", "0.0"), ("TRUE", "FALSE"), ("x", "")])
    file_title, label_title = choose.choice(["file", "Image ID", "path"]), choose.choice(["label", "Class", "kind"])
    extras = choose.sample(["", "age", "notes"], choose.randint(0, 2))
    tables = {}
    for place, (n, split, label) in enumerate(choose.sample(rows, len(rows))):
        name = files[n].removeprefix(f"{words[split]}/") if split_by == "table in folder" else files[n]
        spelt = {
            "path": name,
            "name": Path(name).name,
            "stem": Path(name).stem,
            "windows": "C:\\set\\" + name.replace("/", "\\"),
        }
        record = {title: {"": place, "age": 20 + n % 7, "notes": "a, b" * (n % 5 == 0)}[title] for title in extras}
        record[file_title] = spelt[spelling]
        record |= {own: yes if own == label else no for own in classes} if is_one_hot else {label_title: label}
        record |= {"Usage": words[split]} if split_by == "column" else {}
        file = {"file": words[split], "table in folder": f"{words[split]}/metadata"}.get(split_by, "labels")
        tables.setdefault(file, []).append(record)
    start, end = choose.choice(["", "\ufeff"]), choose.choice(["", "\n\n"])
    for file, records in tables.items():
        if form == "jsonl":
            put(root / f"{file}.jsonl", "\n".join(map(json.dumps, records)))
        else:
            path = put_table(root / f"{file}.csv", [list(records[0]), *(record.values() for record in records)], form)
            put(path, start + path.read_bytes().decode() + end)


def test_one_set_in_random_layouts_and_dialects_reads_back_the_same_or_is_refused():
    refused = 0
    for seed in range(150):
        root = Path(f"set{seed}")
        expected = write_at_random(root, random.Random(seed))
        try:
            manifest = read(root)
        except UserError:
            refused += 1
        else:
            assert {sample.path: (sample.split, *sample.labels) for sample in manifest.samples} == expected, seed
            assert read(root, known=manifest.reading.classes).samples == manifest.samples, seed  # as on resuming
    assert refused <= 7


@pytest.mark.parametrize("third", ["confidence", "predicted_by", "p_value"])
def test_a_users_table_is_read_though_it_begins_like_our_results(third):
    put_classes("d", classes=("new", "old"))
    rows = ([f"{folder}/{n}.png", fruit(n), 1] for folder in ("new", "old") for n in range(4))
    put_table("d/labels.csv", [["path", "label", third], *rows])
    assert summary(read()) == {"classes": FRUIT, "train": 8}


@pytest.mark.parametrize("encoding", ["utf-8", "cp437", None], ids=["macOS", "Windows", "flagged"])
def test_accents_in_a_zip_file_are_kept_whoever_made_it(encoding):
    stand_in = "Q" * len("café".encode(encoding)) if encoding else "café"
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in (stand_in, "tea"):
            archive.writestr(f"{name}/1.png", png())
    content = Path("set.zip").read_bytes().replace(stand_in.encode(), "café".encode(encoding or "utf-8"))
    assert summary(read(put("set.zip", content)))["classes"] == ("café", "tea")


def test_archives_that_were_left_packed_are_named():
    put_classes("d")
    put("d/pear.zip", "a class"), put("d/fig/more.tar.gz", "more of one")
    assert summary(read())["unused"] == ["more.tar.gz", "pear.zip"]
