"""Data shaped like well-known sets and like labelling tools' exports. Each gives its right reading or a refusal."""

import json
import tarfile
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import picture, save
from PIL import Image
from reading_helpers import FRUIT, advice, fruit, labels_of, png, put, put_classes, put_table, read, summary

from cnncli import UserError

DIGITS = ("0", "1", "2")


def by_number(count, name="d/{}.png", split="train"):
    return {name.format(n): (split, fruit(n)) for n in range(count)}


def flat(header, row, count=18, name="d/{}.png", file="d/labels.csv"):
    for number in range(count):
        put(name.format(number))
    return put_table(file, [header, *map(row, reversed(range(count)))])


def one_hot(number, yes="1", no="0"):
    return [yes if number % 3 == column else no for column in range(3)]


def test_chexpert_has_patients_for_groups_and_uncertain_marks():
    header = ["Path", "Sex", "Age", "Frontal/Lateral", "AP/PA", "Effusion", "Mass"]
    for split, patients in (("train", range(9)), ("valid", range(9, 12))):
        rows = []
        for patient in patients:
            marks = (["1.0", ""], ["", "1.0"], ["-1.0", "0.0"])[patient % 3] if split == "train" else ["1.0", "1.0"]
            for view in ("Frontal", "Lateral"):
                put(f"d/{(name := f'{split}/patient{patient:03}/study1/{view}.jpg')}")
                rows.append([f"Chest-v1/{name}", "FM"[patient % 2], 40 + patient, view, "AP"[: patient % 3], *marks])
        put_table(f"d/{split}.csv", [header, *rows])
    manifest = read()
    assert summary(manifest) == {"classes": ("Effusion", "Mass"), "multi": True, "train": 18, "val": 6, "groups": 12}
    assert {(s.labels, s.uncertain) for s in manifest.samples if "patient002" in s.path} == {((), ("Effusion",))}
    assert not manifest.groups_given


def test_roboflow_has_a_table_in_each_split_and_altered_copies():
    expected = {}
    for split, sources, copies in (("train", range(9), 3), ("valid", range(9, 12), 1), ("test", range(12, 14), 1)):
        lines = ["filename, fig, lime, plum, Unlabeled"]
        for source in sources:
            for copy in range(copies):
                put(f"d/{split}/{(name := f'a{source}_jpg.rf.{source * 9 + copy:032x}.jpg')}")
                lines.append(", ".join([name, *one_hot(source), "0"]))
                expected[f"d/{split}/{name}"] = (split.removesuffix("id"), fruit(source))
        put(f"d/{split}/blank.jpg")
        put(f"d/{split}/_classes.csv", "\n".join([*lines, "blank.jpg, 0, 0, 0, 1"]))
    put("d/README.roboflow.txt", "exported")
    assert labels_of(manifest := read()) == expected
    assert summary(manifest) == {"classes": FRUIT, "train": 27, "val": 3, "test": 2, "unlabelled": 3, "groups": 14}


@pytest.mark.parametrize("places", [[""], ["train/", "test/"]])
def test_hugging_face_metadata_beats_the_folders(places):
    expected = {}
    for place in places:
        names = [f"{('east', 'west')[n % 2]}/{n}.png" for n in range(12)]
        records = [{"file_name": name, "label": fruit(n + len(place))} for n, name in enumerate(names)]
        put(f"d/{place}metadata.jsonl", "\n".join(map(json.dumps, records)))
        for record in records:
            expected[put(f"d/{place}{record['file_name']}").as_posix()] = (place[:-1] or "train", record["label"])
    assert labels_of(read()) == expected


def test_captions_are_no_classes():
    put("d/metadata.jsonl", "\n".join(json.dumps({"file_name": f"{n}.png", "text": f"photo {n}"}) for n in range(14)))
    for number in range(14):
        put(f"d/{number}.png")
    assert summary(manifest := read()) == {"unlabelled": 14, "unused": ["metadata.jsonl"]}
    assert "'text'" in manifest.reading.lines()[-1]


@pytest.mark.parametrize(
    "address",
    [
        lambda n: f"/data/upload/7/{uuid.UUID(int=n * 7**40).hex[:8]}-my_{n}.png",
        lambda n: f"/data/local-files/?d=home/images/my%20{n}.png",
        lambda n: f"https://bucket.example/2024/my%20{n}.png?signature=a/b",
    ],
)
def test_label_studio_csv(address):
    header = ["annotation_id", "annotator", "choice", "created_at", "id", "image", "lead_time"]
    flat(header, lambda n: [n, 1, fruit(n), f"10:{n}", n + 1, address(n), n / 7], 18, "d/images/my {}.png", "d/out.csv")
    assert labels_of(read()) == by_number(18, "d/images/my {}.png")


def test_label_studio_writes_several_choices_as_json():
    choices = ["fig", "lime", json.dumps({"choices": ["lime", "fig"]})]
    flat(["id", "image", "choice"], lambda n: [n + 1, f"{n}.png", choices[n % 3]])
    found = labels_of(read())
    assert [found[f"d/{n}.png"][1:] for n in range(3)] == [("fig",), ("lime",), ("fig", "lime")]


def task(number):
    result = [{"from_name": "kind", "type": "choices", "value": {"choices": [fruit(number)]}}]
    guess = [{"result": [{"from_name": "kind", "value": {"choices": ["wrong"]}}]}]
    image = f"/data/upload/1/0a1b2c3d-{number}.png"
    return {"id": number, "data": {"image": image}, "annotations": [{"result": result}], "predictions": guess}


@pytest.mark.parametrize(
    "content",
    [
        [task(n) for n in range(18)],
        [{"image": f"{n}.png", "id": n, "choice": fruit(n)} for n in range(18)],
        {f"{n}.png": fruit(n) for n in range(18)},
        {"labels": [[f"{n}.png", fruit(n)] for n in range(18)]},
        {name: [f"{n}.png" for n in range(start, 18, 3)] for start, name in enumerate(FRUIT)},
        {
            "images": [{"id": 100 + n, "file_name": f"{n}.png", "width": 8} for n in range(18)],
            "annotations": [{"image_id": 100 + n, "category_id": n % 3} for n in range(18)],
            "categories": [{"id": n, "name": name} for n, name in enumerate(FRUIT)],
        },
    ],
)
def test_json_exports(content):
    for number in range(18):
        put(f"d/{number}.png")
    put("d/export.json", json.dumps(content))
    assert labels_of(read()) == by_number(18)


def test_ham10000_has_two_stores_and_lesions():
    rows = [["lesion_id", "image_id", "dx", "dx_type", "age", "sex", "localization", "dataset"]]
    for n in range(24):
        put(f"d/HAM_images_part_{n % 2}/I_{n:05}.jpg")
        rows.append([f"H_{n // 2}", f"I_{n:05}", fruit(n // 2), "ab"[n % 2], n // 4 * 5.0, "male", "ear", "xy"[n % 2]])
    put_table("d/HAM_metadata.csv", rows)
    put_table("d/hmnist_8_8_L.csv", [[*(f"pixel{n:04}" for n in range(64)), "label"], [7] * 65])
    assert summary(read()) == {"classes": FRUIT, "train": 24, "groups": 12, "unused": ["hmnist_8_8_L.csv"]}


def test_plant_pathology_parts_labels_by_spaces():
    cells = [*FRUIT, "fig lime", "lime plum", "fig lime plum"]
    flat(["image", "labels"], lambda n: [f"{n}.png", cells[n % 6]], 18, "d/train_images/{}.png", "d/train.csv")
    put("d/test_images/x.png"), put("d/sample_submission.csv", "image,labels\nx.png,fig")
    expected = {"classes": FRUIT, "multi": True, "train": 18, "unlabelled": 1, "unused": ["sample_submission.csv"]}
    assert summary(read()) == expected


@pytest.mark.parametrize("folder", [fruit, lambda n: "my images"])
def test_paddle_lists_of_paths_and_numbers(folder):
    expected = {}
    for split, numbers in (("train", range(9)), ("val", range(9, 12)), ("test", range(12, 14))):
        put(f"d/{split}_list.txt", "".join(f"./{folder(n)}/{n}.jpg {n % 3}\n" for n in numbers))
        expected |= {put(f"d/{folder(n)}/{n}.jpg").as_posix(): (split, fruit(n)) for n in numbers}
    put("d/labels.txt", "\n".join(FRUIT))
    assert labels_of(manifest := read()) == expected
    assert not manifest.reading.unused
    assert set(labels_of(read("d/test_list.txt", known=FRUIT)).values()) == {("train", "fig"), ("train", "lime")}


def test_gtsrb_has_tracks_and_numbers_for_its_folders():
    header = ["Filename", "Width", "Height", "Roi.X1", "ClassId"]
    for kind in range(3):
        names = [f"{track:05}_{frame:05}.ppm" for track in range(2) for frame in range(3)]
        for name in names:
            put(f"d/Final_Training/Images/{kind:05}/{name}")
        put_table(
            f"d/Final_Training/Images/{kind:05}/GT-{kind:05}.csv", [header, *([n, 8, 8, 1, kind] for n in names)], ";"
        )
        put(f"d/Final_Test/Images/{kind:05}.ppm")
    test = put_table("d/GT-final_test.csv", [header, *([f"{n:05}.ppm", 8, 8, 1, n] for n in range(3))], ";")
    classes = ("00000", "00001", "00002")
    expected = {"classes": classes, "train": 18, "test": 3, "groups": 6}
    assert labels_of(read(tables=test.name)) == labels_of(read())
    assert summary(read()) == expected
    assert summary(read(test, known=classes))["classes"] == classes


def test_isic_has_one_hot_floats_and_a_column_of_zeros():
    flat(
        ["image", *FRUIT, "UNK"], lambda n: [f"I{n}", *one_hot(n, "1.0", "0.0"), "0.0"], 18, "d/Training_Input/I{}.jpg"
    )
    put_table(
        "d/Training_Metadata.csv", [["image", "sex", "lesion_id"], *([f"I{n}", "mf"[n % 2], n // 3] for n in range(18))]
    )
    assert summary(read()) == {"classes": FRUIT, "train": 18, "groups": 6}


def cub(flag):
    names = [f"{n % 3 + 1:03}.{fruit(n)}/{fruit(n)}_{n:04}_{n * 7}.jpg" for n in range(18)]
    for name, values in {"images": names, "image_class_labels": [n % 3 + 1 for n in range(18)]}.items():
        put(f"d/{name}.txt", "".join(f"{n + 1} {value}\n" for n, value in enumerate(values)))
    put("d/train_test_split.txt", "".join(f"{n + 1} {flag(n)}\n" for n in range(18)))
    put("d/bounding_boxes.txt", "".join(f"{n + 1} 1.0 2.0 3.0 4.0\n" for n in range(18)))
    return [put(f"d/images/{name}").as_posix() for name in names]


def test_cub_joins_its_files_by_id():
    paths = cub(lambda n: n % 2)
    expected = {path: (("test", "train")[n % 2], path.split("/")[2]) for n, path in enumerate(paths)}
    assert labels_of(manifest := read()) == expected
    assert not manifest.reading.unused


def test_a_rare_1_in_a_split_file_is_not_taken_for_train():
    cub(lambda n: int(n < 3))
    assert summary(read("d", advice()[0]))["test"] == 3


def test_automl_has_no_header_and_the_split_first():
    uses = ["TRAIN"] * 8 + ["UNASSIGNED", "VALIDATION", "VALIDATION", "TEST"]
    put_table(
        "d/all.csv", [[use, f"gs://bucket/set/{put(f'd/tiles/t{n}.png').name}", n % 3] for n, use in enumerate(uses)]
    )
    assert summary(read()) == {"classes": DIGITS, "train": 9, "val": 2, "test": 1}


def stack(count, first=0):
    return np.stack([np.asarray(picture(n, n, (8, 8))) for n in range(first, first + count)])


def assert_pictures(manifest, pictures):
    """The samples are these pictures, each with its number's label."""
    samples = sorted(manifest.labelled, key=lambda sample: sample.path)
    assert np.array_equal([np.asarray(Image.open(sample.path)) for sample in samples], pictures)
    assert [sample.labels for sample in samples] == [(str(n % 3),) for n in range(len(pictures))]


@pytest.mark.parametrize(
    ("images", "labels", "form"),
    [
        ("{}_images", "{}_labels", lambda array: array),
        ("x_{}", "y_{}", lambda array: array.transpose(0, 3, 1, 2) / np.float32(255)),
        ("X_{}", "Y_{}", lambda array: array.reshape(len(array), -1).astype(int)),
    ],
)
def test_medmnist_and_keras_arrays(images, labels, form):
    arrays = {}
    for split, count, first in (("train", 6, 0), ("test", 3, 6)):
        numbers = np.arange(count) % 3
        arrays[images.format(split)] = form(stack(count, first))
        arrays[labels.format(split)] = np.eye(3)[numbers] if labels[0] == "Y" else numbers[:, None]
    Path("d").mkdir()
    np.savez("d/set.npz", **arrays)
    assert summary(read()) == {"classes": DIGITS, "train": 6, "test": 3}
    assert_pictures(read("d/set.npz"), stack(9))


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": np.zeros((4, 9, 9, 9)), "y": np.arange(4)}, "volumes"),
        ({"x": stack(4), "y": np.arange(3)}, "3 labels for the 4 images"),
        ({"x": stack(2), "y": np.array([{}, {}])}, "Python objects"),
        ({"x": stack(2) - 99.0, "y": np.arange(2)}, "Scale them"),
        ({"y": np.arange(2)}, "one array of images"),
    ],
)
def test_arrays_that_are_no_labelled_pictures(arrays, words):
    np.savez("set.npz", **arrays)
    with pytest.raises(UserError, match=words):
        read("set.npz")


def test_fer_has_its_pixels_in_one_cell():
    greys, uses = stack(9)[..., 0], ["Training"] * 6 + ["PublicTest"] * 2 + ["PrivateTest"]
    rows = ([n % 3, " ".join(map(str, greys[n].ravel())), use] for n, use in enumerate(uses))
    put_table("d/fer.csv", [["emotion", "pixels", "Usage"], *rows])
    assert summary(read()) == {"classes": DIGITS, "train": 6, "val": 2, "test": 1}
    assert_pictures(read(), greys)


@pytest.mark.parametrize("header", [[], [["label", *(f"pixel{n}" for n in range(64))]]])
def test_mnist_has_a_column_for_each_pixel(header):
    greys = stack(6)[..., 0]
    for split in ("train", "test"):
        put_table(f"d/mnist_{split}.csv", [*header, *([n % 3, *grey.ravel()] for n, grey in enumerate(greys))])
    assert summary(read()) == {"classes": DIGITS, "train": 6, "test": 6}
    assert_pictures(read("d/mnist_train.csv"), greys)


@pytest.mark.parametrize("kind", ["bands", "infrared", "drawings"])
def test_pictures_that_are_hard_to_decode_are_listed_like_any(kind):
    import tifffile

    for number in range(6):
        Path("d", fruit(number)).mkdir(parents=True, exist_ok=True)
        bands = np.full((8, 8, 13 if kind == "bands" else 4), 255, np.uint8)
        if kind == "drawings":
            save(bands, f"d/{fruit(number)}/{number}.png")
        else:
            tifffile.imwrite(f"d/{fruit(number)}/{number}.tif", bands, photometric="rgb", planarconfig="contig")
    assert summary(read()) == {"classes": FRUIT, "train": 6}


@pytest.mark.parametrize("title", ["", "Unnamed: 0", "index"])
@pytest.mark.parametrize("written", [float, int])
def test_a_row_number_is_no_file_name(title, written):
    flat([title, "id", "label"], lambda n: [17 - n, written(n), fruit(n)])
    assert labels_of(read()) == by_number(18)


def test_a_row_number_does_not_stand_in_for_names_that_are_not_found():
    flat(["", "id", "label"], lambda n: [n, f"other_{n}", fruit(n)])
    with pytest.raises(UserError, match="may only count the rows"):
        read()


def test_blank_rows_of_a_one_hot_table_are_unlabelled():
    flat(["file", *FRUIT], lambda n: [f"{n}.png", *(one_hot(n) if n < 6 else [""] * 3)])
    assert summary(read()) == {"classes": FRUIT, "train": 6, "unlabelled": 12}


def test_marks_for_missing_values_are_no_classes():
    odd = ["#N/A", "nan", "?", "NA", "", "null", "fig\u200b"]
    flat(["file", "label"], lambda n: [f"{n}.png", odd[n] if n < len(odd) else fruit(n)])
    assert summary(read()) == {"classes": FRUIT, "train": 12, "unlabelled": 6}


@pytest.mark.parametrize(
    ("title", "held_out", "rest", "split"),
    [
        ("set", "holdout", "train", "test"),
        ("phase", "Held-out", "Training", "test"),
        ("in_test_set", "yes", "no", "test"),
        ("validation", "1", "0", "val"),
        ("is_training_image", "False", "True", "test"),
    ],
)
def test_a_split_column_in_other_words(title, held_out, rest, split):
    flat(["file", "label", title], lambda n: [f"{n}.png", fruit(n), held_out if n < 3 else rest])
    assert labels_of(read()) == by_number(18) | by_number(3, split=split)


@pytest.mark.parametrize(
    ("title", "held_out", "rest"), [("set", "blind", "train"), ("kfold", 1, 0), ("partition", "B", "A")]
)
def test_a_split_column_that_is_not_understood_is_refused(title, held_out, rest):
    flat(["file", "label", title], lambda n: [f"{n}.png", fruit(n), held_out if n < 3 else rest])
    as_test, *_, ignored = advice()
    assert labels_of(read("d", as_test)) == by_number(18) | by_number(3, split="test")
    assert labels_of(read("d", ignored)) == by_number(18)


@pytest.mark.parametrize(("title", "out", "kept"), [("exclude", "x", ""), ("Usable", "no", "yes")])
def test_a_flag_leaves_rows_out(title, out, kept):
    flat(["file", *FRUIT, title], lambda n: [f"{n}.png", *one_hot(n), out if n >= 12 else kept])
    assert labels_of(manifest := read()) == by_number(12)
    assert "6 rows" in manifest.reading.lines()[-1]


@pytest.mark.parametrize("source", ["d", "d/train.csv"])
@pytest.mark.parametrize("written", ["{}.png", "{}"])
def test_a_name_never_resolves_into_another_splits_folder(source, written):
    flat(["id", "label"], lambda n: [written.format(n), fruit(n)], 18, "d/test/{}.png", "d/train.csv")
    for number in range(17):
        put(f"d/train/{number}.png")
    manifest = read(source)
    assert summary(manifest)["train"] == 17
    assert not any(path.startswith("d/test") for path in labels_of(manifest))


@pytest.mark.parametrize("folders", [("siteA", "siteB"), ("Leeds", "York")])
def test_a_table_beats_the_folders(folders):
    rows = [[f"{folders[n % 2]}/{n}.png", fruit(n)] for n in range(18)]
    put_table("d/labels.csv", [["file", "label"], *rows[:-1]])
    expected = {put(f"d/{name}").as_posix(): ("train", label) for name, label in rows}
    assert labels_of(manifest := read()) == dict(list(expected.items())[:-1])
    assert manifest.reading.unlabelled == 1
    assert summary(read(labels="folders"))["classes"] == folders


def test_a_table_of_other_facts_beside_class_folders():
    rows = [[put(f"d/{fruit(n)}/{n}.png").name, n, "mf"[n % 2], ("ripe", "green")[n % 2]] for n in range(18)]
    put_table("d/meta.csv", [["file", "width", "sex"], *(row[:3] for row in rows)])
    assert summary(read()) == {"classes": FRUIT, "train": 18, "unused": ["meta.csv"]}
    put_table("d/meta.csv", [["file", "width", "sex", "state"], *rows])
    assert [summary(read("d", setting))["classes"] for setting in advice()] == [("green", "ripe"), FRUIT]


def test_a_column_of_what_people_classify_beats_the_folders():
    rows = [[put(f"d/{('Leeds', 'York')[n % 2]}/{n}.png").name, fruit(n)] for n in range(18)]
    put_table("d/survey.csv", [["photo", "species"], *rows])
    assert summary(read()) == {"classes": FRUIT, "train": 18}


def test_a_json_file_of_splits():
    rows = [[put(f"d/{fruit(n)}/{n}.png").name, n % 3, fruit(n)] for n in range(18)]
    put("d/split.json", json.dumps({"train": rows[:12], "test": rows[12:]}))
    assert summary(read()) == {"classes": FRUIT, "train": 12, "test": 6}


def test_a_short_table_corrects_the_folders():
    put_classes("d")
    put("d/labels.csv", "file,label\nfig/0.png,plum\n")
    found = labels_of(read())
    assert (len(found), found["d/fig/0.png"], found["d/fig/1.png"]) == (12, ("train", "plum"), ("train", "fig"))


@pytest.mark.parametrize("content", ["file,label\nsiteA/0.png,é".encode("cp1252"), "file,label\nx.png,a\ny.png,b"])
def test_folders_do_not_stand_in_for_a_label_table_that_cannot_be_read(content):
    put_classes("d", classes=("siteA", "siteB")), put("d/labels.csv", content)
    assert summary(read("d", *advice())) == {"classes": ("siteA", "siteB"), "train": 8, "unused": ["labels.csv"]}


@pytest.mark.parametrize(
    ("train", "val"),
    [("d", "d/val"), ("d", "d/valid"), ("d/train2017", "d/val2017"), ("d/Training Data", "d/Val Data")],
)
def test_a_split_folder_is_no_class(train, val):
    put_classes(train), put_classes(val, 2)
    assert summary(read()) == {"classes": FRUIT, "train": 12, "val": 6}


@pytest.mark.parametrize("place", ["d/{}", "d/train/{}", "d/{}/train"])
def test_plantvillage_has_versions_of_one_set(place):
    for version in ("colour", "grey", "cut out"):
        put_classes(place.format(version))
    readings = [summary(read("d", setting)) for setting in advice()]
    assert [(reading["classes"], reading["train"]) for reading in readings] == [
        *[(FRUIT, 12)] * 3,
        (FRUIT, 36),
        (("colour", "cut out", "grey"), 36),
    ]


def test_patients_that_each_hold_the_classes_are_groups():
    for patient in range(10250, 10256):
        put_classes(f"d/{patient}", 2, "01")
    assert summary(read()) == {"classes": ("0", "1"), "train": 24, "groups": 6}


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("Imgs/{}.jpg", "Imgs/{}.png"),
        ("scan ({}).png", "scan ({})_mask.png"),
        ("img_{}.png", "mask_{}.png"),
    ],
)
def test_masks_are_no_training_images(photo, mask):
    expected = {}
    for number in range(6):
        expected[save(picture(0, number), f"d/{fruit(number)}/{photo.format(number)}").as_posix()] = (
            "train",
            fruit(number),
        )
        save(np.eye(16, k=number, dtype=bool), f"d/{fruit(number)}/{mask.format(number)}")
    assert labels_of(manifest := read()) == expected
    assert "6 masks" in manifest.reading.lines()[-1]


def test_faces_with_a_mask_are_a_class():
    for number in range(4):
        save(picture(0, number), f"d/mask/{number}.png"), save(picture(1, number), f"d/bare/{number}.png")
    assert summary(read()) == {"classes": ("bare", "mask"), "train": 8}


def test_elpv_has_a_list_with_spaces_and_two_columns_that_could_be_labels():
    put("d/labels.csv", "".join(f"images/c{n}.png  {n % 3 / 2}    {('mono', 'poly')[n // 9]}\n" for n in range(18)))
    for number in range(18):
        put(f"d/images/c{number}.png")
    assert [summary(read("d", s))["classes"] for s in advice()] == [("0.0", "0.5", "1.0"), ("mono", "poly")]


@pytest.mark.parametrize("suffix", ["", ".jpg"])
def test_food101_has_lists_of_each_splits_files(suffix):
    for number in range(13):
        put(f"d/images/{fruit(number)}/{number}.jpg")
    for split, numbers in (("train", range(9)), ("test", range(9, 12))):
        put(f"d/meta/{split}.txt", "".join(f"{fruit(n)}/{n}{suffix}\n" for n in numbers))
    assert summary(read()) == {"classes": FRUIT, "train": 9, "test": 3, "unlabelled": 1}
    assert summary(read("d/meta/train.txt", test="d/meta/test.txt")) == {"classes": FRUIT, "train": 9, "test": 3}


def test_dtd_has_several_sets_of_lists():
    names = [put(f"d/images/{fruit(n)}/{n}.jpg").relative_to("d/images").as_posix() for n in range(12)]
    for number, cut in ((1, slice(0, 3)), (2, slice(3, 9))):
        put(f"d/labels/test{number}.txt", "\n".join(names[cut]))
        put(f"d/labels/train{number}.txt", "\n".join(name for name in names if name not in names[cut]))
    assert sorted(summary(read("d", setting))["test"] for setting in advice()) == [3, 6]


def test_tiny_imagenet_labels_only_its_validation_images_in_a_table():
    for number in range(9):
        put(f"d/train/n0{number % 3}/images/n0{number % 3}_{number}.JPEG"), put(f"d/val/images/val_{number}.JPEG")
    put("d/val/val_annotations.txt", "".join(f"val_{n}.JPEG\tn0{n % 3}\t{n}\t{n + 1}\t63\t63\n" for n in range(9)))
    put("d/test/images/test_0.JPEG")
    assert summary(read()) == {"classes": ("n00", "n01", "n02"), "train": 9, "val": 9, "unlabelled": 1}


def test_nih_has_one_table_and_lists_for_its_splits():
    header = ["Image Index", "Finding Labels", "Follow-up #", "Patient ID", "Patient Age", "View Position"]
    findings = ["Mass", "Edema|Mass", "No Finding"]
    row = lambda n: [f"{n}.png", findings[n % 3], n % 2, n // 2, 50, "PA"]  # noqa: E731
    flat(header, row, 18, "d/images_001/images/{}.png", "d/Data_Entry_2017.csv")
    put("d/BBox_List.csv", "Image Index,Finding Label,x\n1.png,Edema,4")
    put("d/train_val_list.txt", "\n".join(f"{n}.png" for n in range(14)))
    put("d/test_list.txt", "\n".join(f"{n}.png" for n in range(14, 18)))
    found = summary(read())
    assert (found["classes"], found["train"], found["test"], found["groups"]) == (
        ("Edema", "Mass", "No Finding"),
        14,
        4,
        9,
    )


def test_celeba_says_no_with_minus_one():
    lines = [f"{put(f'd/img/{n:06}.jpg').name} {1 if n % 2 else -1:2} {1 if n % 3 else -1:2}" for n in range(12)]
    put("d/list_attr.txt", "\n".join(["12", "Bald Smiling", *lines]))
    manifest = read()
    assert summary(manifest) == {"classes": ("Bald", "Smiling"), "multi": True, "train": 12}
    assert not any(sample.uncertain for sample in manifest.samples)


def test_a_kaggle_test_table_without_the_labels_gives_none():
    for split, extra in (("train", ["species"]), ("test", [])):
        rows = ([f"{split}{n}", ("sun", "shade")[n % 2], *(fruit(n) for _ in extra)] for n in range(18))
        put_table(f"d/{split}.csv", [["id", "light", *extra], *rows])
        for number in range(18):
            put(f"d/{split}/{split}{number}.jpg")
    assert summary(read("d", advice()[1])) == {"classes": FRUIT, "train": 18, "unlabelled": 18}


def test_two_tables_that_disagree_are_refused():
    flat(["file", "label"], lambda n: [f"{n}.png", fruit(n)], file="d/first.csv")
    flat(["file", "label"], lambda n: [f"{n}.png", fruit(n + 1)], file="d/second.csv")
    first, _ = advice()
    assert labels_of(manifest := read("d", first)) == by_number(18)
    assert summary(manifest)["unused"] == ["second.csv"]


def test_an_excel_workbook_with_a_sheet_for_each_split():
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    for split, numbers in (("Train", range(9)), ("Test", range(9, 12))):
        sheet = book.create_sheet(split)
        for row in (["Survey"], [], ["Photo", "Class"], *([n, fruit(n)] for n in numbers)):
            sheet.append(row)
    expected = {put(f"d/{n:03}.png").as_posix(): ("train" if n < 9 else "test", fruit(n)) for n in range(12)}
    book.save("d/survey.xlsx")
    assert labels_of(read()) == labels_of(read("d/survey.xlsx")) == expected
    put("d/survey.xlsx", "no workbook")
    with pytest.raises(UserError, match="not an Excel workbook"):
        read()


def test_archives_of_folders_and_names_that_point_outside_them(tmp_path):
    with zipfile.ZipFile("set.zip", "w") as archive:
        for number in range(6):
            archive.writestr(f"../set/{fruit(number)}/{number}.png", png())
    put_classes("e")
    with tarfile.open("set.tgz", "w:gz") as archive:
        archive.add("e")
    assert [summary(read(name)) for name in ("set.zip", "set.tgz")] == [{"classes": FRUIT, "train": n} for n in (6, 12)]
    assert all(Path(sample.path).resolve().parts[-3:-2] == ("set",) for sample in read("set.zip").samples)
    assert not (tmp_path.parent / "set").exists()
    with pytest.raises(UserError, match="damaged"):
        read(put("cut.zip", Path("set.zip").read_bytes()[:99]))


def test_kaggles_zip_files_beside_their_table():
    put_table("d/train.csv", [["id", "label"], *([n, fruit(n)] for n in range(6))])
    for split in ("train", "test"):
        with zipfile.ZipFile(f"d/{split}.zip", "w") as archive:
            for number in range(6):
                archive.writestr(f"{number}.png", png())
    assert summary(manifest := read()) == {"classes": FRUIT, "train": 6, "unlabelled": 6}
    assert {Path(sample.path).parent.name for sample in manifest.labelled} == {"train"}


@pytest.mark.parametrize(
    ("header", "written"),
    [
        ([["PatientID", "score"]], lambda n: n),
        ([], lambda n: f"Set-v1/scans/{n:03}/"),
        ([["id", "label"]], "{:03}".format),
    ],
)
def test_mura_and_rsna_label_a_folder_for_each_patient(header, written):
    put_table("d/studies.csv", [*header, *([written(n), fruit(n)] for n in range(9))])
    expected = {put(f"d/scans/{n:03}/{v}.png").as_posix(): ("train", fruit(n)) for n in range(9) for v in ("a", "b")}
    settings = [] if header == [["id", "label"]] else advice()[:1]  # the folders could be nine classes
    assert labels_of(manifest := read("d", *settings)) == expected
    assert manifest.reading.groups == 9


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.csv", "folder,family\nfig,a\nlime,b\nplum,b"),
        ("labels.csv", "ClassId,Name\n0,fig\n1,lime\n2,plum"),
        ("train_log.csv", "epoch,loss\n0,0.9\n1,0.5\n2,0.5"),
    ],
)
def test_a_table_about_classes_or_epochs_labels_no_images(name, text):
    for number in range(12):
        put(f"d/{fruit(number)}/{number}.png")
    put(f"d/{name}", text)
    assert summary(read()) == {"classes": FRUIT, "train": 12, "unused": [name]}


@pytest.mark.parametrize("name", ["train_test_split.txt", "partition.txt"])
def test_a_file_of_split_flags_gives_no_labels(name):
    put(f"d/{name}", "".join(f"{put(f'd/{fruit(n)}/{n}.png').name} {int(n < 7)}\n" for n in range(12)))
    settings = advice()[:1] if name == "partition.txt" else []
    assert summary(read("d", *settings)) == {"classes": FRUIT, "train": 7, "test": 5}


def test_a_remark_beside_one_hot_columns_is_not_taken_for_a_label():
    flat(["file", *FRUIT, "is_blurry"], lambda n: [f"{n}.png", *one_hot(n), n % 2])
    assert [summary(read("d", setting))["classes"] for setting in advice()] == [
        FRUIT,
        ("fig", "is_blurry", "lime", "plum"),
    ]


@pytest.mark.parametrize("names", [("fold1", "fold2"), ("colour_images", "grey_images")])
def test_folds_and_versions_are_never_pooled_unasked(names):
    for name in names:
        put_classes(f"d/{name}")
    assert summary(read("d", advice()[0])) == {"classes": FRUIT, "train": 12}


@pytest.mark.parametrize("form", ["{}.0", "{:e}"])
def test_whole_numbers_as_pandas_and_numpy_write_them(form):
    flat(["file", "label"], lambda n: [f"{n}.png", form.format(n % 3)])
    assert summary(read())["classes"] == DIGITS
    assert summary(read(known=("0.0", "1.0", "2.0")))["classes"] == ("0.0", "1.0", "2.0")
