"""The labelling server: its pictures, its refusals, and what survives a kill."""

import io
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import CNN, ROOT, picture, save
from labelling_helpers import heap, rows_of, session_on
from PIL import Image

from cnncli.config.data import Data
from cnncli.labelling.opening import open_session
from cnncli.web.labelling import labelling_app


def client_of(session):
    return TestClient(labelling_app(session), base_url="http://localhost")


def pictures():
    """The responses for the images in photos/, by their names."""
    client = client_of(open_session(Data(path=str(Path("photos").absolute())), Path("labels.csv")))
    cards = client.get("/api/next?count=50").json()["cards"]
    return client, {Path(card["name"]).name: client.get(f"/images/{card['id']}?side=64") for card in cards}


def decoded(response):
    assert response.headers["content-type"] == "image/jpeg"
    return Image.open(io.BytesIO(response.content))


def test_every_format_is_served_as_an_upright_jpeg_without_its_metadata():
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a private note"
    save(picture(0, 0, (200, 100)), "photos/turned.jpg", exif=exif)
    shutil.copy(ROOT / "tests/fixtures/photo.heic", "photos")
    Path("photos/broken.jpg").write_bytes(b"\xff\xd8\xff but no picture")
    _, responses = pictures()
    assert decoded(responses["turned.jpg"]).size == (32, 64) and b"private" not in responses["turned.jpg"].content
    assert max(decoded(responses["photo.heic"]).size) == 64 and responses["broken.jpg"].status_code == 404


def test_twelve_bits_in_sixteen_fill_the_range():
    for number in range(3):
        save(np.tile(np.linspace(0, 4000, 40).astype(np.uint16), (40, 1)) + number, f"photos/{number}.png")
    shades = np.asarray(decoded(pictures()[1]["1.png"]))
    assert shades.min() < 10 and shades.max() > 245


def test_a_changed_image_is_not_shown_from_the_browsers_cache():
    save(picture(0, 0), "photos/a.png")
    client, responses = pictures()
    again = {"url": responses["a.png"].url, "headers": {"if-none-match": responses["a.png"].headers["etag"]}}
    assert client.get(**again).status_code == 304
    save(picture(1, 0, (20, 20)), "photos/a.png")
    assert client.get(**again).status_code == 200


def test_only_the_datas_own_images_are_served():
    secret = save(picture(0, 0), "secret.png").absolute()
    samples = heap(3, on_disk=True)
    Path("labels.csv").write_text("file,label\nphotos/0_cat.png,cat\nsecret.png,dog\n")
    client, other = client_of(session_on(samples)), session_on([*samples, samples[0]._replace(path=str(secret))])
    for name in (other.pool.ids[other.pool.paths.index(str(secret))], "secret.png", "..%2Fsecret.png", "0"):
        assert client.get(f"/images/{name}").status_code in (400, 404)
    assert client.get("/static/..%2Flabelling.py").status_code == 404


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("answers", {"answers": [{"id": "0", "labels": ["cat"]}]}, "not among this data"),
        ("answers", {"answers": [{"labels": 3}]}, "answers.0.id"),
        ("accept", {"confidence": 0}, "confidence"),
        ("undo", {"step": "0"}, "no longer be undone"),
        ("classes/rename", {"name": "owl", "to": "cat"}, "no class 'owl'"),
    ],
)
def test_a_bad_request_gets_a_clear_error_and_writes_nothing(route, body, message):
    response = client_of(session_on(heap(6))).post(f"/api/{route}", json=body)
    assert response.status_code in (400, 422) and message in response.json()["error"]
    assert not Path("labels.csv").exists()


def test_what_was_answered_survives_a_kill():
    heap(6, on_disk=True)
    command = [*CNN, "label", "photos", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                cards = client.get("/api/next?count=2").json()["cards"]
                client.post("/api/classes/add", json={"name": "cat"})
                answers = [{"id": card["id"], "labels": ["cat"]} for card in cards]
                client.post("/api/answers", json={"answers": answers}).raise_for_status()
        finally:
            server.kill()
    assert {name: row["label"] for name, row in rows_of().items()} == {card["name"]: "cat" for card in cards}
