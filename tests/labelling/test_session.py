"""What a session shows, and what a person's answers do."""

from pathlib import Path

import numpy as np
import pytest
from labelling_helpers import (
    KINDS,
    answer_truly,
    features,
    heap,
    labelled,
    make_ready,
    play,
    rows_of,
    session_on,
    truth,
)

from cnncli import UserError
from cnncli.data.manifest import Sample
from cnncli.data.origins import Origin
from cnncli.labelling.records import Answer


def names_with(origin):
    return {name for name, row in rows_of().items() if row["origin"] == origin}


def test_groups_are_of_one_kind_and_between_them_show_every_kind():
    groups = session_on(heap()).groups(6, 4)
    kinds = [{truth(card.name) for card in group} for group in groups]
    assert len(groups) == 6 and all(len(kind) == 1 for kind in kinds) and set.union(*kinds) == set(KINDS)


def test_one_screen_teaches_the_suggestions_of_the_next():
    session = session_on(heap())
    first = session.next(6).cards
    assert not any(card.suggestion for card in first)
    answer_truly(session, first)
    second = session.next(10).cards
    assert [card.suggestion for card in second] == [(truth(card.name),) for card in second]
    assert len({card.id for card in first + second}) == 16 and sum(card.is_random for card in second) == 2


def test_labelling_can_start_before_there_are_features():
    session = play(session_on(heap(), is_ready=False), 2)
    assert len(names_with("random")) == 20 and not session.status().can_suggest
    make_ready(session)
    assert session.status().estimate.accuracy == 1


@pytest.mark.parametrize("count", [1, 2, 7])
def test_a_tiny_heap_can_be_labelled_to_its_end(count):
    session = play(session_on(heap(count)), 3, 3)
    assert len(rows_of()) == count and session.next(3).cards == [] == session.groups(3, 3)


def test_the_random_share_does_not_depend_on_what_the_model_finds_hard():
    play(session_on(heap(300), noise=3), 8)
    drawn = names_with("random")
    unbiased = session_on(heap(300), is_ready=False, file="other.csv").next(len(drawn)).cards
    assert 14 <= len(drawn) < 40 and drawn == {card.name for card in unbiased}


def test_the_estimate_holds_on_new_images_though_the_chosen_ones_are_hard():
    fresh = [sample.path for sample in heap(2500)[1000:]]
    vectors, results = [features(fresh, noise=3)], []
    for draw in range(12):  # another place for the file gives other names, and so another random order
        session = play(session_on(heap(500), noise=3, file="in/" * draw + "labels.csv"), 4, 50)
        scores = session.opinion.head.scores(session.pool.space.projection(vectors))
        accuracy = np.mean(np.array(session.ledger.classes)[scores.argmax(axis=1)] == list(map(truth, fresh)))
        on_chosen = np.mean([c.suggestion == c.labels for c in session.labelled([Origin.CHOSEN], None, 0, 200).cards])
        estimate = session.status().estimate
        results.append(
            [estimate.accuracy - accuracy, on_chosen - accuracy, np.clip(accuracy, *estimate.interval) == accuracy]
        )
    error, error_on_chosen, coverage = np.mean(results, axis=0)
    assert abs(error) < 0.07 < abs(error_on_chosen) and coverage > 0.8  # each mean is good to about 0.02


def test_the_models_labels_are_marked_and_change_neither_the_model_nor_its_score():
    session = play(session_on(heap(300), noise=1.5), 8)
    before, people, offered = session.status(), rows_of(), session.confident(0.9, 300)
    session.accept(0.9)
    assert names_with("model") == {card.name for card in offered.cards} and 50 < offered.total < before.unlabelled
    assert min(card.confidence for card in offered.cards) >= 0.9 and session.status().estimate == before.estimate
    assert any(card.origin is Origin.MODEL for card in session.random(10).cards)
    session.withdraw()
    assert rows_of() == people


def test_review_finds_wrong_labels_and_remembers_those_that_were_kept():
    samples = labelled(heap())
    samples[:2] = [sample._replace(labels=("fox",)) for sample in samples[:2]]
    session = session_on(samples)
    cat, dog = sorted(session.disputed(10).cards, key=lambda card: card.name)
    assert (cat.name, cat.labels, cat.suggestion, dog.suggestion) == ("photos/0_cat.png", ("fox",), ("cat",), ("dog",))
    session.answer([Answer(cat.id, cat.suggestion, cat.labels), Answer(dog.id, dog.labels, dog.labels)], is_review=True)
    assert [rows_of()[card.name]["label"] for card in (cat, dog)] == ["cat", "fox"]
    assert session_on(samples).disputed(10).cards == []


def test_a_rare_class_is_not_disputed_and_more_of_it_can_be_found():
    owls = heap(5, ["owl"])
    session = session_on([*labelled(heap() + owls[:1]), *heap(150)[90:], *owls[1:]])
    assert session.disputed(10).cards == []
    owl = session.labelled([Origin.GIVEN], "owl", 0, 10).cards[0]
    for screen in (session.like(owl.id, 4), session.more_of("owl", 4)):
        assert [truth(card.name) for card in screen.cards] == ["owl"] * 4


def test_related_shots_are_one_card_and_conflict_when_their_labels_differ():
    session = session_on(heap(30))
    pool = session.pool
    pool.shot_id = pool.group_id = np.array([int(Path(path).name.partition("_")[0]) % 15 for path in pool.paths])
    cards = session.next(30).cards
    assert [len(card.related) for card in cards] == [1] * 15
    answer_truly(session, cards)
    assert len(names_with("related")) == 15 == session.status().estimate.images
    other = next(name for name in KINDS if name != truth(cards[0].name))
    session.answer([Answer(cards[0].id, (other,), (truth(cards[0].name),))])
    shown = {(card.id, card.conflict) for card in session.disputed(2).cards}
    assert shown == {(cards[0].id, (truth(cards[0].name),)), (cards[0].related[0], (other,))}


def test_a_stale_tab_does_not_overrule_a_label_or_revive_a_class():
    session = play(session_on(heap()), 1)
    card, another = session.next(2).cards
    session.answer([Answer(card.id, ("cat",))])
    assert session.answer([Answer(card.id, ("dog",)), Answer(another.id, ("dog",))]).overruled == [card.id]
    assert [rows_of()[each.name]["label"] for each in (card, another)] == ["cat", "dog"]
    session.ledger.rename_class("dog", "wolf")
    with pytest.raises(UserError, match="no class 'dog'"):
        session.answer([Answer(session.next(1).cards[0].id, ("dog",))])


def test_undo_leaves_what_has_changed_since():
    session = play(session_on(heap()), 1)
    before, cards = rows_of(), [card for card in session.next(10).cards if not card.is_random]
    step = answer_truly(session, cards).step
    session.answer([Answer(cards[0].id, None, (truth(cards[0].name),))])
    session.ledger.undo(step)
    assert rows_of() == before | {cards[0].name: {"file": cards[0].name, "label": "", "origin": "unusable"}}


def test_classes_are_renamed_merged_and_removed_and_each_can_be_undone():
    session = play(session_on(heap()), 2)
    ledger, before, classes = session.ledger, rows_of(), session.ledger.classes
    assert ledger.add_class(" CAT ") == "cat"
    renamed, merged = ledger.rename_class("cat", "Cat"), ledger.rename_class("fox", "dog")
    assert {row["label"] for row in rows_of().values()} == set(ledger.classes) == {"Cat", "dog"}
    with pytest.raises(UserError, match="Merge it"):
        ledger.remove_class("dog")
    ledger.remove_class(ledger.add_class("owl"))
    ledger.undo(merged)
    ledger.undo(renamed)
    assert (rows_of(), ledger.classes) == (before, classes)
    for name in ("", "a;b", "[]", "two\nlines"):
        with pytest.raises(UserError, match="cannot name a class"):
            ledger.add_class(name)


def test_several_labels_or_none():
    samples = heap(120, ["cat", "dog", "cat+dog", "fox"])
    session = session_on(samples)
    with pytest.raises(UserError, match="Allow several"):
        play(session, 1)
    session.ledger.allow_several(True)
    cards = play(session, 4).next(10).cards
    assert [set(card.suggestion) for card in cards] == [set(truth(card.name).split("+")) for card in cards]
    session.answer([Answer(cards[0].id, ())])
    assert {"[]", "cat;dog"} < {row["label"] for row in rows_of().values()}
    again = session_on(samples)
    assert again.status().multi_label
    with pytest.raises(UserError, match="with several, or with none"):
        again.ledger.allow_several(False)


def test_skipped_and_unusable_images_are_not_offered():
    session = session_on(heap(6))
    cards = session.next(6).cards
    session.skip([cards[0].id])
    session.answer([Answer(cards[1].id, None)])
    assert {card.id for card in session.next(6).cards} == {card.id for card in cards[2:]}
    session.bring_back()
    assert len(session.next(6).cards) == 5


def test_images_like_the_unusable_ones_stop_coming_and_get_no_label_from_the_model():
    samples = heap(240, [*KINDS, "junk"])
    session = session_on([*labelled([s for s in samples[:24] if truth(s.path) != "junk"]), *samples[24:]], noise=1)
    junk = [card for card in session.next(20).cards if truth(card.name) == "junk" and not card.is_random]
    session.answer([Answer(card.id, None) for card in junk])
    again = [card for card in session.next(20).cards if truth(card.name) == "junk" and not card.is_random]
    assert len(again) <= 2 < len(junk)
    assert {truth(card.name) for card in session.confident(0.5, 240).cards} == set(KINDS)


def test_starting_again_goes_on_and_takes_in_new_photos():
    first = play(session_on(heap(30)), 3)
    again = session_on([*heap(40), Sample(heap(41)[-1].path, ("dog",))])
    assert {card.name for card in again.next(20).cards} == {f"photos/{n}_{KINDS[n % 3]}.png" for n in range(30, 40)}
    assert again.status().by_people == 31 and set(first.pool.ids) < set(again.pool.ids)
