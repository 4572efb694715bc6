"""Folders and label tables, as people really have them."""

import os
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from helpers import STACK, folders, picture, save

from cnncli import UserError
from cnncli.config.loading import load_config
from cnncli.data.dataset import prepare
from cnncli.data.sources import scan
from cnncli.layers.options import ConfigError
from cnncli.runtime.pixels import Preprocessing


def data_at(path, **keys):
    return load_config({"data": {"path": str(path), **keys}, "model": STACK}).data


def counts(path, **keys):
    return Counter((sample.split, *sample.labels) for sample in scan(data_at(path, **keys)).labelled)


def prepared(path, **keys):
    return prepare(scan(data := data_at(path, **keys)), data, Preprocessing(8, 8), 0)


def test_clutter_is_neither_image_nor_class():
    folders("d", count=2)
    for name in (".hidden/a.png", "__MACOSX/cat/a.png", "cat/.ipynb_checkpoints/a.png", "cat/._0.png", "runs/x/a.png"):
        save(picture(0, 0), f"d/{name}")
    for name in ("cat/Thumbs.db", "cat/notes.txt", "README", "runs/x/config.yaml"):
        Path("d", name).write_text("BM text")
    save(picture(0, 5), "d/cat/deep/er/no extension", format="JPEG")
    assert counts("d") == {("train", "cat"): 3, ("train", "dog"): 2}


def test_a_repositorys_docs_are_no_class_beside_its_one_folder_of_classes():
    folders("d/PetImages", count=2)
    save(picture(0, 0), "d/docs/figure.png")
    assert counts("d") == {("train", "cat"): 2, ("train", "dog"): 2}
    assert len(counts(folders("e", ("docs", "photos"), 2))) == 2


def test_training_in_the_current_folder_never_takes_runs_for_a_class():
    folders(".", count=2)
    save(picture(0, 0), "runs/preview.png")
    assert len(counts(".")) == 2


def test_odd_names_stay_text_and_match_across_systems():
    names = ("yes", "no", "10", "NA", "crème brûlée")
    folders("d/train", names, 1)
    folders("d/val", [unicodedata.normalize("NFD", names[-1])], 1, first=9)
    dataset = prepared("d")
    assert set(dataset.classes) == set(names)
    assert dataset.classes[dataset.targets[dataset.rows["val"][0]]] == names[-1]


@pytest.mark.skipif(os.name == "nt", reason="symlinks need privileges")
def test_symlinks_are_followed_but_not_in_circles(tmp_path):
    folders("d", count=2)
    folders("elsewhere", ["fox"], 3)
    for link, target in (("d/fox", "elsewhere/fox"), ("d/cat/up", "d"), ("d/self", "d"), ("d/dog/a", "d/dog/a")):
        Path(link).symlink_to(tmp_path / target)
    assert counts("d") == {("train", "cat"): 2, ("train", "dog"): 2, ("train", "fox"): 3}


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Training_Set", "VALID", "test_set"),
        ("a/a/training/training", "a/a/Validation/Validation", "a/a/testing"),
    ],
)
def test_split_folders_under_their_many_names_and_wrappers(names):
    for count, name in enumerate(names, 1):
        folders(f"d/{name}", count=count)
    assert counts("d") == {(split, c): n for n, split in enumerate(("train", "val", "test"), 1) for c in ("cat", "dog")}


@pytest.mark.parametrize(
    ("places", "splits"),
    [
        (["train/{}", "dev/{}", "eval/{}"], {"train", "val", "test"}),
        (["asl_train/{}", "asl_test/{}"], {"train", "test"}),
        (["{}/train", "{}/test"], {"train", "test"}),
        (["{}", "test"], {"train"}),
        (["{}", "test/{}"], {"train", "test"}),
        (["train/{}", "predict", "samples"], {"train"}),
        (["train/{}", "test/all"], {"train"}),
    ],
)
def test_splits_never_become_classes(places, splits):
    for place in places:
        for kind, name in enumerate(("cat", "dog")):
            save(picture(kind, 0), f"d/{place.format(name)}/{kind}.png")
    assert set(counts("d")) == {(split, name) for split in splits for name in ("cat", "dog")}


def test_classes_named_like_splits_and_a_layout_that_could_be_either():
    for name in ("valid", "invalid"):
        folders("parts", [name], count=1)
    assert set(counts("parts")) == {("train", "valid"), ("train", "invalid")}
    folders("d/train", ("steam", "diesel"), 1), folders("d/car", ("suv", "van"), 1)
    with pytest.raises(UserError, match="the training split, or a class"):
        counts("d")


def test_labels_in_file_names_survive_copies_and_case_and_name_the_odd_one():
    for name in ("cat.1", "cat.1 (1)", "cat.2 - Copy", "Cat.3", "dog.1", "dog.2"):
        save(picture(0, 0), f"d/{name}.jpg")
    assert counts("d") == {("train", "cat"): 4, ("train", "dog"): 2}
    save(picture(0, 0), "d/logo.jpg")
    with pytest.raises(UserError, match=r"logo\.jpg"):
        counts("d")


def test_a_table_wins_over_folders_that_only_store_images():
    for number in range(4):
        save(picture(0, number), f"d/images_part_{number % 2}/p{number}.jpg")
    Path("d/meta.csv").write_text("image_id,dx\np0,a\np1,a\np2,b\np3,b\n")
    assert counts("d") == {("train", "a"): 2, ("train", "b"): 2}


def test_a_class_may_be_called_train():
    assert {label for _, label in counts(folders("d", ("bus", "car", "train"), 2))} == {"bus", "car", "train"}


@pytest.mark.parametrize("test_folder", ["test1", "test/test", "test/unknown"])
def test_kaggles_labels_in_file_names_and_unlabelled_test_folder(test_folder):
    for number in range(3):
        for name in (f"train/cat.{number}.jpg", f"train/Great_Dane_{number}.jpg", f"{test_folder}/{number}.jpg"):
            save(picture(0, number), f"d/{name}")
    assert counts("d") == {("train", "cat"): 3, ("train", "Great_Dane"): 3}


def test_a_validation_folder_may_lack_a_class_but_not_add_one():
    folders("d/train", count=3)
    save(picture(1, 9), "d/val/dog/0.png")
    dataset = prepared("d")
    assert dataset.targets[dataset.rows["val"]].tolist() == [1]
    os.rename("d/val/dog", "d/val/wolf")
    with pytest.raises(UserError, match="'wolf'"):
        prepared("d")


@pytest.mark.parametrize(
    "files", [["cat/1.png", "cat/2.png"], ["1.png", "2.png"], ["IMG_1.png", "IMG_2.png", "DSC_1.png", "DSC_2.png"], []]
)
def test_no_or_one_class_shows_the_expected_layout(files):
    Path("d").mkdir()
    for name in files:
        save(picture(0, 0), f"d/{name}")
    with pytest.raises(UserError, match="Expected one folder for each class"):
        prepared("d")


def test_an_empty_class_folder_is_named():
    (folders("d") / "fox").mkdir()
    with pytest.raises(UserError, match=r"(?s)fox is empty.*Expected one folder"):
        prepared("d")


def test_exclude_and_keys_that_do_not_apply():
    folders("d", count=3)
    Path("list.txt").write_text("# reason\nd/cat/0.png\n\ndog\\1.png\n")
    assert counts("d", exclude="list.txt") == {("train", "cat"): 2, ("train", "dog"): 2}
    for keys in ({"exclude": ["nowhere.png"]}, {"label_column": "x"}, {"group": "folder"}, {"group": "patient"}):
        with pytest.raises(ConfigError):
            counts("d", **keys)


@pytest.fixture
def table():
    for name in "123":
        save(picture(0, int(name)), f"d/images/{name}.jpg")

    def read(text, **keys):
        Path("d/labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        manifest = scan(data_at("d/labels.csv", **keys))
        assert [Path(sample.path).resolve() for sample in manifest.samples] == sorted(
            Path("d/images").resolve().iterdir()
        )
        return manifest

    return read


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nimages/1.jpg,NA\nimages/2.jpg,é\nimages/3.jpg,NA\n",
        "\ufeffFile Name;LABEL\r\n1.jpg;NA\r\n2.jpg;é\r\n3.jpg;NA\r\n;\r\n",
        "sep=;\nMy labels;\nExported;2024\n\nimage;kind\n\n 1.jpg ; NA\n2.JPG;é \n;\n3.jpg;NA\nTotal;3\n",
        "label\tid\nNA\t3\né\t2\nNA\t1",
        ',id,file,notes,Class\n0,1,images\\1.jpg,,NA\n1,2,C:\\me\\images\\2.jpg,x,é\n2,3,./images/3,"a, b",NA\n',
        "1.jpg,NA\n2.jpg,é\n3.jpg,NA\n1.jpg,NA\n",
        "file,NA,é\n1.jpg,1,0\n2.jpg,FALSE,TRUE\n3.jpg,1.0,\n",
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(table, text):
    manifest = table(text)
    assert [sample.labels for sample in manifest.samples] == [("NA",), ("é",), ("NA",)]
    assert not manifest.multi_label


@pytest.mark.parametrize(
    "text",
    [
        *(f"file,labels\n1.jpg,a\n2.jpg,{both}\n3.jpg,\n" for both in ("a;b", '"a, b"', "a|b")),
        "file;labels\n1.jpg;a\n2.jpg;a,b\n3.jpg;\n",
        "file,labels\n1.jpg,['a']\n2.jpg,\"['a', 'b']\"\n3.jpg,[]\n",
        "file,a,b\n1.jpg,1,0\n2.jpg,1,1\n3.jpg,0,0\n",
    ],
)
def test_label_lists_and_columns_with_a_valid_negative(table, text):
    manifest = table(text)
    assert [sample.labels for sample in manifest.samples] == [("a",), ("a", "b"), ()]
    assert manifest.multi_label


@pytest.mark.parametrize(
    ("text", "words", "cure"),
    [
        ("file,colour,shape\n1.jpg,a,x\n2.jpg,b,y\n3.jpg,a,z", "data.label_column", {"label_column": "Shape"}),
        (
            "left,right,label\n1.jpg,2.jpg,a\n2.jpg,3.jpg,b\n3.jpg,1.jpg,a",
            "data.image_column",
            {"image_column": "left"},
        ),
        ("file,labels\n1.jpg,a\n2.jpg,b\n3.jpg,", ":4: .*data.task", {"task": "multi"}),
        ("file,label\n1.jpg,a\n2.jpg,b\n3.jpg,a\n1.jpg,b", ":5: .*data.task", {"task": "multi"}),
        ('file,label\n1.jpg,"tench, Tinca"\n2.jpg,b\n3.jpg,b', "data.task", {"task": "single"}),
        ("file,tags\n1,haze\n2,haze sea\n3,sea", "label_separator", {"label_separator": " "}),
        ('file,label,notes\n1,a,"big\n2,b,\n3,a,', "quotation mark left open", None),
        ("file,labels,\n1,a,b\n2,a,\n3,b,", ":2: .*quotation", None),
        ("file,species,x,y\n1,a,4,5\n2,b,6,7\n3,a,8,9", "data.label_column", {"label_column": "species"}),
        ("file,label\n1.jpg,a\n2.jpg,a,b\n3.jpg,a", ":3: .*quotation", None),
        ("file,label\n1.jpg,cat\n2.jpg,Cat\n3.jpg,dog", ":3: .*spelling", None),
        ("file,label,split\n1.jpg,a,train\n2.jpg,b,tset\n3.jpg,a,val", ":3: .*'tset'", None),
        ("file,label\n1.jpg,é\n".encode("cp1252"), "UTF-8", None),
        ("file,label\n7.jpg,a\n8.jpg,b", "data.images", None),
        ("file,a,a\n1.jpg,0,1\n2.jpg,1,0\n3.jpg,0,1", "same name", None),
    ],
)
def test_an_ambiguous_table_names_the_cause_and_the_key_that_settles_it(table, text, words, cure):
    with pytest.raises(UserError, match=words):
        table(text)
    if cure:
        table(text, **cure)


def test_grades_with_a_decimal_comma_are_not_taken_for_lists(table):
    text = "file;label\n1.jpg;1\n2.jpg;1,5\n3.jpg;2"
    with pytest.raises(UserError, match="one label or several"):
        table(text)
    assert [sample.labels for sample in table(text, task="single").samples] == [("1",), ("1,5",), ("2",)]


def test_split_and_group_columns(table):
    samples = table("file,Split,Patient,finding\n1.jpg,Training,p1,a\n2.jpg,valid,p2,b\n3.jpg,TEST,p3,a").samples
    assert [(s.split, s.group, *s.labels) for s in samples] == [
        ("train", "p1", "a"),
        ("val", "p2", "b"),
        ("test", "p3", "a"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file,a,b\nzed,1,0\n1,1,0\n2,0,1", [("train", "a"), ("train", "b"), ("train", "a")]),  # the first is missing
        (",a,b\n1,1,0\n2,0,1", [("train", "a"), ("train", "b")]),
        ("image_id_1,label\n1,a\n2,b", [("train", "a"), ("train", "b")]),
        ("file,label,Data Split\n1,a,train\n2,b,test", [("train", "a"), ("test", "b")]),
        ("file,a,b,is_test\n1,1,0,0\n2,0,1,1", [("train", "a"), ("test", "b")]),
        ("file,a,b,split\n1,1,0,train\n2,0,1,train\n3,,,test", [("train", "a"), ("train", "b")]),
        ("file,camera,phone\n1,TRUE,TRUE\n2,FALSE,TRUE", [("train", "camera", "phone"), ("train", "phone")]),
        ("file,labels\n1,\"('a', 'b')\"\n2,[7 8]", [("train", "a", "b"), ("train", "7", "8")]),
    ],
)
def test_tables_that_are_easily_misread(table, text, expected):
    Path("d/t.csv").write_text(text)
    assert [(sample.split, *sample.labels) for sample in scan(data_at("d/t.csv")).labelled] == expected


def test_a_missing_image_is_never_replaced_by_a_namesake():
    folders("d", count=2)
    Path("d/t.csv").write_text("file,label\nfox/0.png,fox\ncat/0.png,cat\ndog/0.png,dog\n")
    assert [os.path.exists(sample.path) for sample in scan(data_at("d/t.csv")).samples] == [True, True, False]
    Path("d/t.csv").write_text("file,label\n0.png,cat\n1.png,dog\n")
    with pytest.raises(UserError, match="could be"):
        scan(data_at("d/t.csv"))


def test_splits_named_in_the_config_replace_the_datas_own(pets, caplog):
    other = folders("other", ("dog", "fox"), 2).resolve()
    samples = scan(data_at(pets, test=str(other))).samples
    assert {Path(sample.path) for sample in samples if sample.split == "test"} == set(other.glob("*/*"))
    assert "Not used: the data's own 18 test images" in caplog.text
    samples = scan(data_at(pets, val=str(pets / "test"), test=0)).samples
    assert Counter(sample.split for sample in samples) == {"train": 90, "val": 18}


def test_a_tables_images_can_be_grouped_by_their_folders():
    rows = [f"{save(picture(n % 2, n), f'site{n // 2}/{n}.png')},{'ab'[n % 2]}" for n in range(4)]
    Path("labels.csv").write_text("\n".join(["file,label", *rows]))
    groups = [Path(sample.group).name for sample in scan(data_at("labels.csv", group="folder")).samples]
    assert groups == ["site0", "site0", "site1", "site1"]


def test_whatever_is_left_out_of_the_classes_is_named(caplog):
    save(picture(0, 0), folders("d", count=4) / "loose.png")
    Path("d/fox").mkdir()
    for name in ("d/fox/broken.png", "d/notes/read.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("text")
    folders("d", count=8, first=10)
    assert prepared("d").classes == ["cat", "dog"]
    assert all(words in caplog.text for words in ("in no class folder", "no images: notes", "is left of fox"))


def test_rows_without_a_label_are_left_out_of_a_single_label_table():
    rows = [f"{save(picture(n, 0), f'{n}.png')},{label}" for n, label in enumerate(["a", "", "b"])]
    Path("labels.csv").write_text("\n".join(["file,label", *rows]))
    assert counts("labels.csv") == {("train", "a"): 1, ("train", "b"): 1}
    assert scan(data_at("labels.csv")).reading.unlabelled == 1
