from pathlib import Path

import numpy as np
import pytest
from helpers import (
    BACKBONE,
    Crash,
    at_step,
    config,
    crash,
    folders,
    last_weights,
    picture,
    probabilities,
    same_weights,
    save,
)
from safetensors.numpy import load_file

import cnncli
from cnncli.config.loading import load_config
from cnncli.nn.store import save_model
from cnncli.runs.answers import read_answers

pytestmark = pytest.mark.usefixtures("quick", "backbone_weights")


def pooled(path, *layers, data=None, **train):
    first = {"pretrained": {"name": BACKBONE, "blocks": "auto", "pooling": "auto"}}
    settings = {"finetune": "frozen", **train}
    return {"data": {"path": str(path), "size": 32, **(data or {})}, "model": [first, *layers], "train": settings}


def test_the_choice_is_saved_as_a_config_that_gives_the_same_model_and_ships_only_its_blocks(backbone_weights):
    run = cnncli.train(pooled(folders("photos", count=60)))
    chosen = load_config(run.config_file).backbone
    assert chosen.blocks[-1] < 5  # colour needs no depth
    assert not any("conv_head" in name or "blocks.6" in name for name in load_file(run.model_file))
    assert run.onnx_file.stat().st_size < backbone_weights.stat().st_size / 4
    images = [picture(kind, 500) for kind in range(3)]
    first, again = (probabilities(cnncli.load(r).predict(images)) for r in (run, cnncli.train(run.config_file)))
    assert first[:2].argmax(1).tolist() == [0, 1]
    np.testing.assert_allclose(first, again, atol=0.01)


def test_the_head_learns_from_our_validation_images_and_is_graded_without_them():
    for number in range(60):  # labels that can only be memorised
        save(picture(0, number), Path("noise", "ab"[number % 2], f"{number}.png"))
    run, without_val = (cnncli.train(pooled("noise", data={"val": share})) for share in (0.5, 0))
    assert same_weights(run, without_val)
    assert run.result["val"]["accuracy"] == cnncli.evaluate(model=run, split="val").scores.accuracy < 0.7


def test_a_run_extended_by_epochs_forgets_the_validation_images_that_must_choose_among_them():
    run = cnncli.train(pooled(folders("photos")))
    assert read_answers(run).includes_val
    extended = cnncli.train(resume=run, overrides={"train.epochs": 1})
    answers = read_answers(extended)
    assert (answers.includes_val, len(answers.hashes), len(extended.history)) == (False, 22, 2)


@pytest.mark.parametrize("change", [{"train.finetune": "full"}, {"augment.flip": "horizontal"}])
def test_a_frozen_run_is_fine_tuned_by_one_setting_and_scored_on_images_that_it_has_not_learnt(change):
    parent = cnncli.train(pooled(folders("photos")))
    assert read_answers(parent).includes_val
    child = cnncli.train(start_from=parent, overrides=change)
    assert len(child.history) > 1 and not read_answers(child).includes_val
    assert child.result["val"]["seen_in_training"] == 0
    assert cnncli.evaluate(model=child, split="train").to_json()["seen_in_training"] == 22
    assert len(cnncli.train(parent.config_file, overrides=change).history) > 1


def test_a_frozen_run_says_why_it_takes_no_more_time():
    with pytest.raises(cnncli.UserError, match="fits only a head"):
        cnncli.train(resume=cnncli.train(pooled(folders("photos"))), time=60)


def test_a_run_that_learnt_its_validation_images_is_compared_with_a_stack_by_its_fair_answers():
    frozen, stack = cnncli.train(pooled(folders("photos"))), cnncli.train(config("photos", epochs=1))
    compared = cnncli.compare(frozen, stack).to_json()
    assert (compared["images"], compared["a"]["accuracy"]) == (2, frozen.result["val"]["accuracy"])


def test_a_student_learns_nothing_of_the_validation_images_from_a_teacher_that_has():
    def answers():
        student = cnncli.train(config("photos", epochs=1), teacher=teacher)
        assert student.result["val"]["seen_in_training"] == 0 and student.result["distillation"]["is_fair"]
        return read_answers(student, "teacher.npz").probabilities

    teacher = cnncli.train(pooled(folders("photos"), data={"val": 0.25}))
    assert read_answers(teacher).includes_val
    own, model = answers(), cnncli.load(teacher)
    assert own.argmax(1).tolist() == [0] * 9 + [1] * 9
    model.network.output.weight.data.neg_()  # the head that has learnt them must play no part
    save_model(teacher.model_file, model.network, model.card)
    np.testing.assert_allclose(own, answers(), atol=1e-5)


def test_int8_of_a_head_that_learnt_every_image_is_judged_by_fair_answers():
    for number in range(60):  # labels that can only be memorised
        save(picture(0, number), Path("noise", "ab"[number % 2], f"{number}.png"))
    run = cnncli.train(pooled("noise", data={"val": 0.5}))
    assert cnncli.export(run, int8=True, max_drop=100).fp32.score == run.result["val"]["accuracy"]


def test_a_users_own_validation_images_are_never_fitted_on():
    folders("given/train", count=10), folders("given/val", count=3, first=50)
    answers = read_answers(cnncli.train(pooled("given")))
    assert (len(answers.hashes), answers.includes_val) == (20, False)


def test_it_fine_tunes_resumes_and_grows():
    settings = pooled(folders("photos"), {"output": "sigmoid"}, finetune="partial", epochs=2, batch_size=8)
    unbroken = cnncli.train(settings)
    assert not read_answers(unbroken).includes_val  # they choose the epoch
    with at_step(4, crash), pytest.raises(Crash):
        cnncli.train(settings, out="broken")
    assert same_weights(unbroken, cnncli.train(resume="broken"))
    grown = cnncli.train(folders("photos", count=3, first=90), start_from=unbroken, overrides={"train.epochs": 1})
    assert last_weights(grown).keys() == last_weights(unbroken).keys()
    assert probabilities(cnncli.load(grown).predict([picture(0, 7), picture(1, 7)])).argmax(1).tolist() == [0, 1]


def test_hidden_layers_take_every_feature_that_auto_offers(pets):
    run = cnncli.train(pooled(pets, {"dense": 8}, epochs=1))
    assert load_config(run.config_file).backbone.blocks == (2, 3, 4, 5)
    assert run.result["test"]["accuracy"] > 0.9
