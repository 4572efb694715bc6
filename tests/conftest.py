import os

import platform_helpers  # noqa: F401
import pytest
from helpers import BACKBONE, config, folders
from hypothesis import settings

import cnncli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cpu_only_with_own_cache(tmp_path_factory):
    os.environ["CNN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    root = tmp_path_factory.mktemp("pets")
    folders(root / "train", ("cat", "dog", "fox"), 30)
    folders(root / "test", ("cat", "dog", "fox"), 6, first=100)
    return root


@pytest.fixture(scope="session")
def run(pets, tmp_path_factory):
    """A finished run that tests must not change."""
    settings = config(pets, augment={"flip": "horizontal"}, epochs=4)
    return cnncli.train(settings, out=tmp_path_factory.mktemp("runs") / "pets", device="cpu", quiet=True)


@pytest.fixture
def quick(monkeypatch):
    """Train without drawing charts, which takes longer than these small runs do."""
    from cnncli.reports import charts

    monkeypatch.setattr(charts, "curve", lambda *_: b"")
    monkeypatch.setattr(charts, "calibration", lambda *_: b"")
    monkeypatch.setattr("cnncli.runs.board.Board.picture", lambda *_: None)
    monkeypatch.setattr(charts, "confusion", lambda *_: b"")


@pytest.fixture(scope="session")
def backbone_weights():
    from cnncli.layers.kinds import Pretrained
    from cnncli.nn.backbones import weights_file

    try:
        return weights_file(Pretrained(name=BACKBONE))
    except cnncli.UserError:
        if os.environ.get("CI"):
            raise
        pytest.skip("the backbone's weights cannot be downloaded")
