import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import httpx
import numpy as np
import pytest
import timm
import torch
from helpers import process
from huggingface_hub import errors

import cnncli
from cnncli import UserError
from cnncli.config.loading import load_config
from cnncli.layers.pretrained import POOLINGS, Pretrained
from cnncli.nn import backbones
from cnncli.nn.block_pooling import Oddest
from cnncli.nn.export import export
from cnncli.nn.network import Network, plan_layers
from cnncli.runtime.card import Card
from cnncli.runtime.preprocessing import Preprocessing
from cnncli.runtime.task import SingleLabel


def network(size, *layers, **options):
    config = load_config({"data": {"size": size}, "model": [{"pretrained": options}, *layers]})
    return Network(plan_layers(config.model, config.input_shape, SingleLabel(list("abc")))).eval()


def test_pooled_features_are_statistics_of_timms_own_blocks_and_later_blocks_are_gone():
    pooled = network(160, name="test_vit", blocks=[3, 2], pooling=["std", "token", "max"])
    whole, images = timm.create_model("test_vit", num_classes=0).eval(), torch.randn(2, 3, 160, 160)
    dropped = whole.load_state_dict(pooled.backbone.net.state_dict(), strict=False).missing_keys
    assert {name.split(".")[1] for name in dropped} == {"3", "4", "5"}
    tokens = whole.norm(whole.blocks[:2](whole._pos_embed(whole.patch_embed(images))))
    expected = {"token": tokens[:, 0], "max": tokens[:, 1:].amax(1), "std": tokens[:, 1:].std(1, correction=0)}
    features = pooled.backbone(images)
    assert [slot[:2] for slot in pooled.backbone.slots] == [(block, name) for block in (3, 2) for name in expected]
    for _, name, columns in pooled.backbone.slots[3:]:
        torch.testing.assert_close(features[:, columns], expected[name])


def test_a_cnns_summary_is_its_plain_embedding_whatever_the_statistics():
    backbone, images = (
        network(64, name="test_resnet", blocks="auto", pooling="auto").backbone,
        torch.randn(6, 3, 64, 64),
    )
    backbone.fit_pools([images[:3], images[3:]])
    features = backbone(images)
    assert features.mean(0).abs().max() < 1e-3
    torch.testing.assert_close(backbone.summary(features), backbone.net(images), atol=1e-4, rtol=1e-4)


def test_the_oddest_patch_is_the_one_off_the_usual_directions_and_not_the_largest():
    torch.manual_seed(0)
    spread = torch.tensor([10.0, 10.0] + [0.3] * 62)
    oddest, patches = Oddest(64), torch.randn(1, 100, 64) * spread
    oddest.fit(torch.randn(20, 100, 64) * spread)
    patches[0, 7], patches[0, 8] = 16 * torch.eye(64)[5], 22 * torch.eye(64)[0]
    assert oddest(patches)[0, 5] > 12


@pytest.mark.parametrize(("name", "size"), [("test_vit", 160), ("test_efficientnet", 64), ("densenet121", 32)])
def test_every_pooling_exports(name, size):
    model = network(size, name=name, blocks="auto", pooling=list(POOLINGS))
    model.backbone.fit_pools([torch.randn(4, 3, size, size)])
    pixels = np.random.default_rng(0).integers(0, 256, (2, size, size, 3), np.uint8)
    assert export(model, Card(list("abc"), False, [], Preprocessing(size, size)), pixels, {})[1] < 1e-3


@pytest.mark.parametrize(
    ("options", "after", "message"),
    [
        ({"blocks": [6]}, [], "has only 5 blocks"),
        ({"blocks": [0]}, [], "block numbers from 1"),
        ({"pooling": ["median"]}, [], "token, mean, max"),
        ({"blocks": [3], "pooling": ["token"]}, [], "a token only at its last block"),
        ({"blocks": [3]}, ["global_pool"], "gives a vector"),
    ],
)
def test_options_that_cannot_work_are_refused(options, after, message):
    with pytest.raises(UserError, match=message):
        cnncli.summary({"model": [{"pretrained": {"name": "resnet18", **options}}, *after]}, 2)


@pytest.mark.parametrize(("name", "shape"), [("pit_ti_224", (256, 7, 7)), ("mixer_s32_224", (512, 7, 7))])
def test_transformers_that_end_without_a_grid_give_maps_too(name, shape):
    assert cnncli.summary({"model": [{"pretrained": name}, "global_pool"]}, 2)[0].shape == shape


@pytest.mark.parametrize(
    ("kind", "advice"),
    [(errors.GatedRepoError, "Accept their terms"), (errors.RepositoryNotFoundError, "has no model.safetensors")],
)
def test_a_refusal_by_the_hub_is_not_blamed_on_the_network(kind, advice, monkeypatch):
    def refuse(*_):
        raise kind("refused", response=httpx.Response(403, request=httpx.Request("GET", "https://example.invalid")))

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(UserError, match=advice):
        backbones.weights_file(Pretrained(name="resnet18"))


def test_weights_download_under_a_timeout_that_means_never(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"ETag": '"abc"', "X-Repo-Commit": "0" * 40, "Content-Length": "7"}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

    code = "from cnncli.nn.backbones import *; print(weights_file(Pretrained(name='resnet18')).read_text())"
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        settings |= dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "1500000000")
        done = process(sys.executable, "-c", code, env=os.environ | settings | {"HF_HUB_OFFLINE": "0"})
        hub.shutdown()
    assert done.stdout.strip() == b"weights", done.stderr
