"""The docs, the stored format and the package as it is installed."""

import inspect
import os
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml
from helpers import ROOT, folders, picture, probabilities, process

import cnncli
from cnncli.cli import app
from cnncli.config.loading import load_config
from cnncli.config.reference import reference_tables

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def test_the_config_reference_is_up_to_date():
    assert (ROOT / "docs/config.md").read_text(encoding="utf-8").endswith(reference_tables())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_docs_use_real_commands_configs_and_links(page):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"^cnn .*", "".join(blocks(page, "sh")), re.M):
        _, name, *words = shlex.split(line, comments=True)
        known = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, line
    for text in blocks(page, "yaml"):
        load_config({"model": ["flatten"]} | yaml.safe_load(text))
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()


def test_a_run_of_format_1_opens_predicts_and_resumes(quick):
    """The fixture was trained on `folders("d")`. It must never be regenerated."""
    run = shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    for model in (run, shutil.copy("run/model.safetensors", "alone.safetensors")):
        assert probabilities(cnncli.load(model).predict(picture(0, 0)))[0, 0] == pytest.approx(0.8825, abs=1e-3)
    resumed = cnncli.train(resume=run, overrides={"train.epochs": 3, "data.path": folders("d")})
    assert [line["epoch"] for line in resumed.history] == [1, 2, 3]


def test_a_model_of_format_1_reads_deep_images_as_it_did():
    """The expected values are those of release 0.1.0."""
    ramp = np.arange(64).reshape(8, 8) / 63
    images = [*((ramp * top).astype("uint16") for top in (200, 4000, 40_000)), (ramp * 3000.5).astype("float32")]
    answers = probabilities(cnncli.load(ROOT / "tests/fixtures/format-1").predict(images))
    assert answers[:, 0] == pytest.approx([0.954876, 0.978784, 0.916206, 0.945645], abs=1e-5)


def test_a_wheel_holds_all_that_the_package_needs():
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, name)
    shutil.copytree(ROOT / "cnncli", "cnncli", ignore=shutil.ignore_patterns("__pycache__"))
    built = process(sys.executable, "-c", "from setuptools.build_meta import build_wheel; print(build_wheel('dist'))")
    packed = zipfile.ZipFile(Path("dist", built.stdout.decode().splitlines()[-1])).namelist()
    assert {path.as_posix() for path in Path("cnncli").rglob("*") if path.is_file()} <= set(packed)


def test_every_public_name_exists_and_is_documented():
    for public in (getattr(cnncli, name) for name in cnncli.__all__):
        assert public.__doc__
        for argument in inspect.signature(public).parameters if inspect.isfunction(public) else ():
            assert re.search(rf"{argument}:|`{argument}`", public.__doc__), (public, argument)


def test_training_works_under_the_spawn_start_method_in_a_cp1252_terminal():
    folders("d", ("猫", "é"))
    Path("script.py").write_text(
        "import multiprocessing\n"
        "from cnncli.cli import main\n"
        "if __name__ == '__main__':\n"
        "    child = multiprocessing.get_context('spawn').Process(target=main)\n"
        "    child.start(), child.join(), exit(child.exitcode)\n"
    )
    legacy = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONUTF8": "0", "PYTHONWARNDEFAULTENCODING": "1"}
    result = process(sys.executable, "script.py", "train", "d", "--set", "train.epochs=1", env=legacy)
    assert result.returncode == 0, result.stderr
    assert "(é, \\u732b)" in result.stderr.decode("cp1252")
    assert not re.search(rb"cnncli.*EncodingWarning", result.stderr)
