"""No command destroys a user's file, or gives a result that other settings or data made."""

import csv
import errno
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer
from helpers import Crash, at_step, cnn, cnn_json, config, crash, folders, picture, process, save, tree, written

import cnncli
from cnncli import UserError
from cnncli.cli import app, printing

pytestmark = pytest.mark.usefixtures("quick")

# For each option that names an output: a command in which {} is that name, and the name's suffix.
OUTPUTS = {
    ("train", "--out"): ("train config.yaml --out {}", ""),
    ("train", "--resume"): ("train config.yaml --resume {}", ""),
    ("sweep", "--out"): ("sweep config.yaml --trials 1 --out {}", ""),
    ("init", "--out"): ("init d --scratch --out {}", ".yaml"),
    ("preview", "--out"): ("preview config.yaml --out {}", ".png"),
    ("summary", "--out"): ("summary config.yaml --out {}", ".svg"),
    ("check", "--out"): ("check d --no-labels --out {}", ".html"),
    ("check", "--exclude-list"): ("check d --no-labels --exclude-list {}", ".txt"),
    ("evaluate", "--csv"): ("evaluate d --csv {}", ".csv"),
    ("evaluate", "--out"): ("evaluate d --report --out {}", ".html"),
    ("explain", "--out"): ("explain d/0.png --out {}", ".png"),
    ("similar", "--out"): ("similar d/0.png --out {}", ".png"),
    ("export", "--out"): ("export --images d --out {}", ".onnx"),
    ("export", "--bundle"): ("export --images d --bundle {}", ""),
    ("predict", "--embeddings"): ("predict d --embeddings {}", ".npz"),
    ("predict", "--copy-to"): ("predict d --copy-to {}", ""),
}
# --labels is read as well as written, so tests/labelling has what it may and may not touch.
INPUT_OPTIONS = {"--labels", "--model", "--from", "--images", "--in", "--teacher"}


@pytest.fixture
def desk(run):
    shutil.copytree(run, "runs/pets")
    rows = [f"{save(picture(n % 3, n), f'd/{n}.png').name},{('cat', 'dog', 'fox')[n % 3]}" for n in range(30)]
    Path("d/labels.csv").write_text("\n".join(["file,label", *rows]))
    written(config("d", epochs=1))


def attempt(command, name, *more):
    words = [word.format(name) for word in shlex.split(command)]
    return typer.testing.CliRunner().invoke(app, [*words, *more], catch_exceptions=False)


def test_the_table_names_every_option_that_takes_a_path():
    commands = typer.main.get_command(app).commands
    found = {
        (name, option.opts[0])
        for name, command in commands.items()
        for option in command.params
        if option.opts[0].startswith("--") and option.type.name == "path" and option.opts[0] not in INPUT_OPTIONS
    }
    assert found == set(OUTPUTS)


@pytest.mark.parametrize("option", OUTPUTS, ids=" ".join)
def test_no_output_option_changes_an_input_or_a_foreign_file(desk, option):
    command, suffix = OUTPUTS[option]
    foreign = Path(f"mine{suffix}")
    if suffix:
        foreign.write_text("the user's own")
    else:
        for name in ("config.yaml", "split.csv", "report.html", "model.onnx", "README.md", "cat/0.png"):
            (foreign / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy("config.yaml", foreign / name)
    read = Path(
        "runs/pets/model.safetensors" if option[0] in ("export", "explain", "similar", "predict") else "d/labels.csv"
    )
    os.link(read, alias := Path(f"alias{suffix}"))  # an input, under a name that the option accepts
    before, adds_copies = tree(), option[1] == "--copy-to"
    has_force = "--force" in cnn(option[0], "--help").stdout
    for target, more in (
        (foreign, ()),
        ("d", ()),
        ("d/0.png", ()),
        ("d/labels.csv", ()),
        (alias, ["--force"] * has_force),
    ):
        result = attempt(command, target, *more)
        assert result.exit_code == 2 or adds_copies, (target, result.output)
        assert before.items() <= tree().items() if adds_copies else tree() == before, target


@pytest.mark.parametrize(
    "option", [o for o, (_, suffix) in OUTPUTS.items() if suffix not in ("", ".yaml")], ids=" ".join
)
def test_an_earlier_output_is_replaced_unless_it_was_edited(desk, option):
    command, suffix = OUTPUTS[option]
    out = Path(f"out{suffix}")
    assert [attempt(command, out).exit_code for _ in range(2)] == [0, 0]
    out.write_bytes(edited := out.read_bytes().replace(b"\n", b"\r\n", 1))
    assert ("--force" in attempt(command, out).stderr, out.read_bytes()) == (True, edited)
    assert (attempt(command, out, "--force").exit_code, out.read_bytes() != edited) == (0, True)


def test_rows_with_a_corrected_label_are_kept(desk):
    cnn("evaluate", "d", "--csv", rows := Path("rows.csv"))
    table = list(csv.reader(rows.read_text().splitlines()))
    assert len(table) == 31 and len(set(map(len, table))) == 1
    rows.write_bytes(edited := rows.read_bytes().replace(b".png,cat,", b".png,dog,", 1))
    assert "--force" in cnn("evaluate", "d", "--csv", rows, status=2).stderr and rows.read_bytes() == edited


@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs a privilege there")
def test_an_output_that_is_a_link_stays_one(desk):
    cnn("evaluate", "--csv", "rows.csv")
    Path("link.csv").symlink_to("rows.csv")
    before = Path("rows.csv").read_bytes()
    cnn("evaluate", "d", "--csv", "link.csv")
    assert Path("link.csv").is_symlink() and Path("rows.csv").read_bytes() != before


def test_outputs_of_another_kind_or_in_use_as_inputs_stay(desk):
    Path("d/30.png").touch()
    with Path("d/labels.csv").open("a") as table:
        table.write("\n30.png,cat")
    cnn("check", "d", "--no-labels", "--exclude-list", "bad.txt", status=3)
    cnn("explain", "d/0.png", "--out", "why.png")
    Path("summary.png").write_text("mine")
    before = tree()
    cnn("check", "d", "--no-labels", "--set", "data.exclude=bad.txt", "--exclude-list", "bad.txt", status=2)
    cnn("preview", "config.yaml", "--out", "why.png", status=2)
    cnn("explain", "why.png", "--out", "why.png", "--force", status=2)
    cnn("evaluate", "--report", "--out", "runs/pets/report.html", "--force", status=2)
    assert tree() == before
    cnn("evaluate", "--report", "--robustness", "--out", "summary.html")
    assert Path("summary.png").read_text() == "mine"


def test_a_full_disk_leaves_no_half_copy_and_no_half_bundle(desk, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", full)
        assert "No space" in cnn("predict", "d/0.png", "--copy-to", "sorted", status=1).stderr
        assert "No space" in cnn("export", "--bundle", "service", status=1).stderr
    assert not [path for path in Path("sorted").rglob("*") if path.is_file()] and not list(Path().glob("service*"))
    cnn("export", "--bundle", "service")


def test_a_run_that_lost_its_checkpoint_keeps_its_model(desk):
    for name in ("result.json", "checkpoint.safetensors"):
        Path("runs/pets", name).unlink()
    before = tree()
    assert "--from" in cnn("train", "--resume", "runs/pets", status=2).stderr
    assert tree() == before


def test_a_failed_extension_leaves_the_finished_run_and_can_go_on():
    run = cnncli.train(config(folders("d"), epochs=1, lr=1e-5))
    products = [run.model_file, run.onnx_file, run.result_file, run.report_file]
    before = [file.read_bytes() for file in products]
    cnn("evaluate", "--report")
    (run.path / "robustness.png").write_bytes(b"the user's own")
    with at_step(7, crash), pytest.raises(Crash):
        cnncli.train(resume=run, overrides={"train.epochs": 5, "train.lr": 0.01})
    assert [file.read_bytes() for file in products] == before
    assert cnn_json("evaluate")["accuracy"] == run.result["val"]["accuracy"]
    assert cnncli.train(resume=run).result["epochs"] == 5
    assert all(file.read_bytes() != old for file, old in zip(products, before, strict=True))
    assert "does not match" not in cnn("predict", "d/cat/0.png").stderr
    assert not (run.path / "evaluation.html").exists() and (run.path / "robustness.png").exists()


def test_folds_resume_only_in_their_own_folder():
    assert "no other --out" in cnn("train", "d", "--folds", 2, "--resume", "a", "--out", "b", status=2).stderr


@pytest.mark.parametrize(
    "command",
    ["train config.yaml --resume r", "train config.yaml --folds 2 --resume r", "sweep config.yaml --trials 1 --out r"],
)
def test_a_stored_result_is_never_given_for_other_settings_or_labels(command):
    written(config(folders("d"), epochs=1))
    assert cnn(*command.split()).stdout == cnn(*command.split()).stdout
    assert "model.0.conv.filters: 6 -> 2" in cnn(*command.split(), "--set", "model.0.conv.filters=2", status=2).stderr
    os.rename("d/cat/0.png", "d/dog/was a cat.png")
    assert "data has changed" in cnn(*command.split(), status=2).stderr


def test_sweeps_of_the_same_name_in_one_database_stay_apart():
    written(config(folders("d"), epochs=1))
    for place in ("a/sweep", "b/sweep"):
        cnn("sweep", "config.yaml", "--trials", 1, "--out", place, "--storage", "sqlite:///s.db")
        assert Path(place, "trial-0/result.json").exists()
    for storage in ("s.db", "nothing://s.db"):
        assert "--storage" in cnn("sweep", "config.yaml", "--out", "c", "--storage", storage, status=2).stderr
    assert not Path("c").exists()


def test_a_damaged_onnx_file_never_answers(desk, run):
    content = bytearray(run.onnx_file.read_bytes())
    content[content.index(cnncli.load(run).network.output.weight.detach().numpy().tobytes()[:16]) + 3] ^= 0x40
    for place in ("runs/pets/model.onnx", "alone.onnx"):
        Path(place).write_bytes(content)
    with pytest.raises(UserError, match="checksum"):
        cnncli.load("alone.onnx")
    expected = cnn_json("predict", "d/0.png", "--model", run)["probabilities"]
    assert cnn_json("predict", "d/0.png")["probabilities"] == pytest.approx(expected, abs=1e-4)
    cnn("export")
    assert "does not match" not in cnn("predict", "d/0.png").stderr


@pytest.mark.parametrize(
    ("name", "command"), [("result.json", "train --resume runs/pets"), ("metrics.jsonl", "evaluate --report")]
)
def test_a_truncated_record_is_named_and_can_be_written_anew(desk, name, command):
    os.truncate(Path("runs/pets", name), 20)
    assert f"{name} is damaged" in cnn(*command.split(), status=2).stderr
    assert "damaged" in cnn("runs").stdout
    Path("runs/pets/result.json").unlink()
    assert len(cnncli.train(resume="runs/pets").history) == 4


def test_csv_spells_out_control_characters_on_a_terminal_alone(capsys, monkeypatch):
    printing.say_csv([["a\x1b[2J"]])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    printing.say_csv([["a\x1b[2J"]])
    assert capsys.readouterr().out == "a\x1b[2J\na\\x1b[2J\n"


def test_an_invalid_argument_elsewhere_is_not_taken_for_a_closed_pipe(desk, monkeypatch):
    def broken(*_):
        raise OSError(errno.EINVAL, "A DLL failed to load")

    monkeypatch.setattr("torch.manual_seed", broken)
    assert "DLL failed" in cnn("train", "config.yaml", status=1).stderr


def test_a_bundles_command_takes_the_rules_of_predict(desk):
    cnn("export", "--bundle", "service")

    def bundle(*words):
        return process(sys.executable, "-m", "predictor", *words, cwd="service")

    assert b"--min-confidence" in bundle("--help").stdout
    for rules in (["--min-confidence", "1"], ["--threshold", "dog=0", "--top", "2", "--tta"]):
        found, expected = json.loads(bundle("../d/0.png", *rules).stdout), cnn_json("predict", "d/0.png", *rules)
        assert found["label"] == expected["label"] != "cat"
        assert found["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-6)
    assert bundle("../d/0.png", "--threshold", "wolf=0.5").returncode == 2
