"""The label file, as the page, a person and a second process write it."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from labelling_helpers import answer_truly, heap, labelled, play, rows_of, session_on

from cnncli import UserError
from cnncli.data.manifest import canonical
from cnncli.data.origins import Origin
from cnncli.labelling.file import Label, LabelFile
from cnncli.labelling.records import Answer

FILE = Path("labels.csv")


def labels_by_name():
    return {Path(path).name: label.classes for path, label in LabelFile(FILE).labels.items()}


@pytest.mark.parametrize(
    "content",
    [
        b"file,label\nphotos/0_cat.png,cat\nphotos/1_dog.png,dog\nphotos/2_fox.png,\n",
        b"\xef\xbb\xbfFile;Label;\r\nphotos\\0_cat.png; cat;\r\n;;\r\n./photos/1_dog.png;dog ;\r\n",
        b"label\tfile\ncat\t0_cat.png\ndog\t1_dog",
    ],
)
def test_a_file_typed_by_hand_or_saved_by_a_spreadsheet_is_read(content):
    heap(3, on_disk=True)
    FILE.write_bytes(content)
    assert labels_by_name() == {"0_cat.png": ("cat",), "1_dog.png": ("dog",)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"image,class\na.png,cat\n", "not a label file"),
        (b"file,label\na.png,cat\na.png,dog\n", "labels.csv:3: a.png has another label"),
        (b"file,label\na.png,cat,dog\n", "labels.csv:2: 3 cells"),
        (b'file,label\na.png,"cat\nb.png,dog\n', "quotation mark"),
        (b"file,label,origin\na.png,cat,Spain\n", "the origin 'Spain'"),
        (b"file,label\na.png,caf\xe9\n", "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused_and_never_written(content, message):
    session = play(session_on(heap()), 1)
    cards = session.next(5).cards
    FILE.write_bytes(content)
    with pytest.raises(UserError, match=message), session.ledger.editing():
        answer_truly(session, cards)
    assert FILE.read_bytes() == content


NAMES = st.text(st.sampled_from("ab =+-@'\",|#[é漢1"), min_size=1, max_size=6).map(canonical).filter(bool)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(NAMES, st.lists(NAMES, max_size=3, unique=True))
def test_any_name_comes_back_as_it_was_and_is_no_formula(name, classes):
    FILE.unlink(missing_ok=True)
    saved = {os.path.abspath(f"{name}.png"): Label(tuple(classes), Origin.CHOSEN)}
    LabelFile(FILE).save(saved)
    assert LabelFile(FILE).labels == saved
    assert not any(cell.startswith(("=", "+", "@")) for row in rows_of().values() for cell in row.values())


def test_a_persons_own_columns_and_rows_are_kept():
    FILE.write_text("file,Note,label\nphotos/0_cat.png,blurred,cat\nphotos/1_dog.png,ask Ann,\nother/x.png,,owl\n")
    session = session_on(heap())
    dog = session.pool.ids[session.pool.paths.index(os.path.abspath("photos/1_dog.png"))]
    step = session.answer([Answer(dog, (session.ledger.add_class("dog"),))]).step
    assert rows_of()["photos/1_dog.png"].items() >= {"Note": "ask Ann", "label": "dog"}.items()
    session.ledger.undo(step)
    assert [(row["Note"], row["label"]) for row in rows_of().values()] == [
        ("blurred", "cat"),
        ("ask Ann", ""),
        ("", "owl"),
    ]


def test_the_datas_own_labels_splits_and_groups_are_copied_at_the_first_save():
    samples = labelled(heap(30))
    samples[0] = samples[0]._replace(split="test", group="ann")
    session = session_on(samples, file="out/labels.csv")
    assert not Path("out").exists()
    session.ledger.rename_class("dog", "wolf")
    rows = rows_of("out/labels.csv")
    assert len(rows) == 30 and rows["../photos/1_dog.png"]["label"] == "wolf"
    assert list(rows["../photos/0_cat.png"].values())[1:] == ["cat", "", "test", "ann"]
    assert session_on(samples, file="out/labels.csv").ledger.classes == ["cat", "fox", "wolf"]


def test_two_processes_and_an_editor_lose_none_of_each_others_labels():
    one, other = session_on(heap()), session_on(heap())
    cards = one.next(9).cards
    with one.ledger.editing():
        answer_truly(one, cards[:3])
    with FILE.open("a") as file:
        file.write(f"{cards[3].name},owl\n")
    with other.ledger.editing():
        answer_truly(other, cards[4:6])
    with one.ledger.editing():
        answer_truly(one, cards[6:])
    assert set(rows_of()) == {card.name for card in cards}
    assert rows_of()[cards[3].name]["label"] == "owl" and "owl" in one.ledger.classes


def test_labels_that_an_editors_older_copy_wiped_out_can_be_put_back():
    session = play(session_on(heap()), 1)
    older = FILE.read_text()
    play(session, 1)
    expected = {name: row["label"] for name, row in rows_of().items()}
    FILE.write_text("")  # as an editor leaves it for a moment
    session.ledger.refresh()
    FILE.write_text(older + "other/x.png,owl,\n")
    with session.ledger.editing():
        assert session.status().loss.labels == 10
        session.ledger.undo(session.status().loss.step)
    assert {name: row["label"] for name, row in rows_of().items()} == expected | {"other/x.png": "owl"}
    assert session.status().loss is None


def test_an_edit_in_the_middle_of_a_save_is_not_overwritten():
    session = play(session_on(heap()), 1)
    with session.ledger.editing(), pytest.raises(UserError, match="Try again"):
        FILE.write_text(edited := FILE.read_text() + "other/x.png,owl,\n")
        play(session, 1)
    assert FILE.read_text() == edited


def test_a_save_that_fails_changes_nothing(monkeypatch):
    session = play(session_on(heap()), 1)
    before, cards = (FILE.read_bytes(), session.status()), session.next(5).cards

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space"):
        patched.setattr(os, "fsync", full)
        answer_truly(session, cards)
    assert (FILE.read_bytes(), session.status()) == before
    answer_truly(session, cards)
    assert len(rows_of()) == 15
