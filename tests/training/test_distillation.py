import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import Crash, at_step, cnn, cnn_json, config, crash, folders, picture, same_weights, save, written

import cnncli
from cnncli import UserError
from cnncli.nn.losses import SOFTENING, loss_for
from cnncli.runs.split_file import read_split
from cnncli.runtime.task import make_task
from cnncli.training.student import STUDENT

pytestmark = pytest.mark.usefixtures("quick")

PETS = ("cat", "dog", "fox")


@pytest.fixture
def teacher(run):
    return shutil.copytree(run, "teacher")


def inbox(kinds=(0, 1, 2), count=10):
    for kind in kinds:
        for seed in range(500, 500 + count):
            save(picture(kind, seed), f"inbox/{kind}-{seed}.png")
    return "inbox"


def splits(run):
    return {line.hash: line.split for line in read_split(run)}


def test_a_configs_network_keeps_its_teachers_split_and_ends_beside_it():
    teacher = cnncli.train(config(folders("photos", count=20), data={"val": 0.25, "test": 0.25}), out="teacher")
    own = config("photos", [{"conv": 2}, "global_pool"], seed=7, data={"size": 8})
    del own["data"]["path"]
    text = cnn("train", written(own), "--teacher", "teacher", "--out", "student").stdout
    student = cnncli.load("student").run
    assert splits(student) == splits(teacher)
    found = student.result["distillation"]
    assert (found["split"], found["images"]) == ("test", 10)
    for name, run in (("teacher", teacher), ("student", student)):
        assert found[name]["bytes"] == run.onnx_file.stat().st_size and found[name]["images_per_second"] > 0
        assert found[name]["score"] == cnncli.evaluate(model=run).scores.accuracy
        assert any(line.startswith(name) and line.endswith(f"{found[name]['score']:.1%}") for line in text.splitlines())


def test_a_class_is_learnt_from_unlabelled_images_alone(teacher, pets):
    own = config(folders("few", PETS[:2], first=200), data={"unlabelled": inbox(count=16)}, epochs=6)
    student = cnncli.train(own, teacher=teacher)
    assert cnncli.load(student).classes == list(PETS)
    assert cnncli.evaluate(pets / "test", model=student).scores.accuracy == 1
    assert student.result["distillation"]["teacher"]["score"] == 1


def test_it_resumes_exactly_grows_and_remembers_once_its_teacher_is_gone(teacher, pets):
    own = config(folders("new", PETS, first=200), augment={"mixup": 0.4}, data={"unlabelled": inbox()})
    whole = cnncli.train(own, teacher=teacher)
    assert not same_weights(whole, cnncli.train(own | {"data": {"path": "new", "size": 12}}))
    with pytest.raises(Crash), at_step(11, crash):
        cnncli.train(own, teacher=teacher, out="stopped")
    shutil.rmtree(teacher)
    Path("inbox/0-500.png").rename("away.png")
    with pytest.raises(UserError, match="1 unlabelled image that stopped started with cannot be found"):
        cnncli.train(resume="stopped")
    Path("away.png").rename("inbox/renamed.png")
    save(picture(0, 999), "inbox/arrived since.png")
    assert same_weights(whole, cnncli.train(own, teacher=teacher, resume="stopped"))

    grown = cnn("train", folders("new", PETS, 2, first=300), "--from", "stopped", "--out", "grown")
    assert "is gone, so this run learns from the labels alone" in grown.stderr
    for seen, count in ((pets / "train", 81), (folders("labelled since", PETS, 10, first=500), 30)):
        assert cnncli.evaluate(seen, model="grown").seen.sum() == count


def test_copies_of_held_out_images_and_unreadable_files_are_not_learnt(teacher, pets):
    shutil.copytree(pets / "test", Path(inbox(count=2), "copies"))
    Path("inbox/broken.png").write_bytes(b"no picture")
    own = written(config(pets, data={"unlabelled": "inbox"}, epochs=1))
    said = cnn("train", own, "--teacher", teacher).stderr
    assert "on 87 images, 6 without a label" in said and "1 unlabelled image that cannot be read" in said


def test_the_default_student_is_small_and_survives_int8(teacher):
    from cnncli.layers.pretrained import Pretrained
    from cnncli.nn.backbones import weights_file

    try:
        weights_file(Pretrained(name=STUDENT))
    except UserError:
        pytest.skip("the student's weights cannot be downloaded")
    found = cnn_json("train", "--teacher", teacher, "--set", "train.epochs=1", "--set", "data.size=32")
    assert found["distillation"]["student"]["bytes"] < 7e6 and found["test"]["accuracy"] > 0.8
    assert yaml.safe_load(Path(found["run"], "config.yaml").read_bytes())["train"]["teacher"] == str(
        Path(teacher).absolute()
    )
    assert cnncli.export(found["run"], int8=True).int8.bytes < 2e6


def test_multi_label():
    rows = ["file,labels"]
    for number in range(60):
        pixels = np.random.default_rng(number).integers(0, 100, (16, 16, 3), np.uint8)
        pixels[..., [channel for channel in range(3) if number >> channel & 1]] += 150
        save(pixels, f"{'photos' if number < 44 else 'inbox'}/{number}.png")
        rows.append(f"photos/{number}.png,{';'.join(name for bit, name in enumerate('rgb') if number >> bit & 1)}")
    own = config(written("\n".join(rows[:45]), "labels.csv"), data={"task": "multi", "val": 0.25}, epochs=6)
    student = cnncli.train(own, teacher=cnncli.train(own), overrides={"data.unlabelled": "inbox"})
    assert student.result["distillation"]["measure"] == "mAP" and student.result["val"]["map"] > 0.95


def test_the_loss_has_the_gradient_of_hintons():
    logits, taught = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0))
    logits.requires_grad_()
    loss, labels = loss_for(make_task(list("abcd"), False)), torch.tensor([0, 1, 2, 3, 0])
    ours = loss.distilled(loss(logits, loss.soft_targets(labels.numpy())), logits, (taught / SOFTENING).softmax(1))
    divergence = torch.nn.KLDivLoss(reduction="batchmean")((logits / 3).log_softmax(1), (taught / 3).softmax(1))
    theirs = 0.2 * torch.nn.functional.cross_entropy(logits, labels) + 0.8 * 9 * divergence
    assert torch.allclose(*(torch.autograd.grad(value, logits)[0] for value in (ours, theirs)), atol=1e-6)


def test_mistakes_are_refused_and_leave_no_run(teacher, pets):
    own = written(config(pets))
    for words, problem in (
        ([pets, "--teacher", "nowhere"], "--teacher needs a run's folder"),
        ([own, "--set", "data.unlabelled=inbox"], "no effect without a teacher"),
        ([own, "--teacher", teacher, "--set", "data.unlabelled=inbox"], "inbox does not exist"),
        ([own, "--teacher", teacher, "--set", f"data.path={folders('zoo', ('cat', 'emu'))}"], "does not know emu"),
        ([own, "--teacher", teacher, "--set", "data.task=multi"], "only the data is multi-label"),
        ([own, "--teacher", teacher, "--folds", 2], "without --from or --teacher"),
        ([own, "--set", f"train.teacher={teacher}", "--folds", 2], "folds' test images"),
    ):
        assert problem in cnn("train", *words, status=2).stderr
    assert not list(Path().glob("runs/*/*"))


def test_a_spent_budget_asks_the_teacher_little_and_still_ends_beside_it(teacher):
    own = written(config(folders("new", PETS, first=800), data={"unlabelled": inbox()}, time=1))
    said = cnn("train", own, "--teacher", teacher)
    assert "The time allows asking the teacher about" in said.stderr and "0 without a label" in said.stderr
    assert "images/s" in said.stdout
