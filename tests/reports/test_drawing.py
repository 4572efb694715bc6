from pathlib import Path
from xml.etree import ElementTree

from helpers import ROOT, cnn
from torch import nn

import cnncli
from cnncli.reports.drawing import network_svg


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_summary_draws_each_maps_size_in_order():
    cnn("summary", ROOT / "configs/lenet5.yaml", "--classes", 10, "--out", "lenet.svg")
    sizes = [text for text in texts(Path("lenet.svg").read_bytes()) if text.replace("×", "").isdecimal()]
    assert sizes == ["1×32×32", "6×28×28", "6×14×14", "16×10×10", "16×5×5", "120×1×1", "120", "84", "10"]


def test_every_layer_in_branches_is_drawn():
    found = texts(network_svg(cnncli.summary(ROOT / "configs/googlenet.yaml", 10)))
    assert (sum(text.startswith("conv ") for text in found), found.count("concatenate")) == (57, 9)


def test_a_users_name_stays_text():
    odd = type("A<b>&", (nn.Flatten,), {})()
    assert "A<b>&" in texts(network_svg(cnncli.summary({"model": [odd]}, 2)))
