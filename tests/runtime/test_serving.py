"""The server, through real connections on loopback."""

import os
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import httpx
import jsonschema
import numpy as np
import pytest
from helpers import CNN, cnn, cnn_json, picture, save
from PIL import Image
from serving_helpers import Gated, connect, encoded, head, metric, png, reply, server_process, serving, until

import cnncli
from cnncli.runtime.parallel import THREADS

STRANGER = encoded(Image.new("RGB", (16, 16), "white"))


@pytest.fixture(scope="module")
def client(run):
    with serving(cnncli.load(run), megabytes=2, megapixels=1) as client:
        yield client


def assert_same(served, printed):
    assert list(served) == list(printed)
    assert served == {key: pytest.approx(value, abs=1e-5) for key, value in printed.items()}


def assert_documented(client, response):
    api, request = client.get("/openapi.json").json(), response.request
    documented = api["paths"][request.url.path][request.method.lower()]["responses"][str(response.status_code)]
    schema = documented["content"]["application/json"]["schema"]
    jsonschema.validate(response.json(), schema | {"components": api["components"]})


def occupy(client, model, stack):
    """Shut the model's gate, with a request in each thread's hands."""
    model.gate.clear()
    stack.callback(model.gate.set)
    for _ in range(THREADS):
        before = len(model.batches)
        stack.enter_context(connect(client, head(len(png())) + png()))
        until(lambda: len(model.batches) > before)  # noqa: B023
    model.batches.clear()


def test_a_body_or_a_file_gets_the_answer_of_predict(run, client):
    path = save(picture(1, 7, (300, 200)), "chien é.jpg")
    printed = cnn_json("predict", path, "--model", run.path)
    assert_same(client.post("/predict", files={"file": (path.name, path.read_bytes())}).json(), printed)
    for kind in ("image/jpeg", "image/png", "application/x-www-form-urlencoded"):  # curl's default is the last
        response = client.post("/predict", content=path.read_bytes(), headers={"Content-Type": kind})
        assert_same(response.json(), printed | {"path": None})
    assert_documented(client, response)


def test_several_files_give_a_list_in_which_a_bad_one_fails_alone(client):
    contents = [png(0), png(1)[:90], png(2), b"", png(1, size=(1001, 1000))[:5000], png(1)]
    response = client.post("/predict", files=[("file", (f"{n}.png", each)) for n, each in enumerate(contents)])
    assert [answer["path"] for answer in response.json()] == [f"{n}.png" for n in range(6)]
    assert [answer.get("label") for answer in response.json()] == ["cat", None, "fox", None, None, "dog"]
    assert "past the limit of 1,000,000 pixels" in response.json()[4]["error"]
    assert_documented(client, response)


FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + png() + b"\r\n"


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        ({}, 400, "empty"),
        ({"content": b"plain words"}, 422, "not a known image format"),
        ({"content": encoded(Image.new("1", (2000, 2000)), "TIFF")}, 422, "past the limit"),
        ({"content": bytes(2_000_001)}, 413, "2 MB"),
        ({"content": [bytes(100_000)] * 30}, 413, "2 MB"),  # chunked, so with no length to go by
        ({"files": {"image": ("a.png", png())}}, 400, "'image'"),
        ({"files": {"note": (None, "hello")}}, 400, "no file"),
        ({"files": [("file", ("a.png", b"x"))] * 257}, 400, "256"),
        ({"content": PART + PART, "headers": FORM}, 400, "cut short"),
        ({"content": b"nonsense", "headers": FORM}, 400, "cannot be read"),
        ({"content": png(), "params": {"min_confidence": 0.9}}, 400, "min_confidence"),
        ({"files": {"file": png()}, "data": {"always-answer": "1"}}, 400, "always-answer"),
        ({"content": png(), "headers": {"Origin": "http://other.example"}}, 403, "other sites"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_json_that_names_the_cause(client, sent, status, words):
    response = client.post("/predict", **sent)
    assert (response.status_code, words in response.json()["error"]) == (status, True), response.text
    assert_documented(client, response)
    assert client.post("/predict", content=png()).json()["label"] == "cat"


def test_it_reads_no_path_fetches_no_url_and_writes_no_file(client, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "absent")  # so that making a temporary file fails
    for name in (str(save(picture(0, 0), "a.png").resolve()), f"{client.base_url}/model"):
        fetched = metric(client, 'cnn_requests_total{route="/model",status="200"}')
        for sent in ({"content": name}, {"json": {"url": name}}, {"files": {"file": (None, name)}}):
            assert client.post("/predict", **sent).status_code in (400, 422)
        assert client.post("/predict", files={"file": (name, b"")}).json()["error"] == "the file is empty"
        assert metric(client, 'cnn_requests_total{route="/model",status="200"}') == fetched
    large = encoded(picture(2, 0, (700, 700)), "BMP")
    assert client.post("/predict", files={"file": ("b.bmp", large)}).status_code == 200
    assert os.listdir() == ["a.png"]


def test_a_client_that_sends_everything_before_it_reads_still_sees_its_refusal(client):
    with connect(client, head(30_000_000, "Connection: close") + bytes(30_000_000)) as connection:
        assert reply(connection)[0] == 413
        assert connection.recv(1) == b""


def test_what_is_not_yet_a_request_is_refused_in_json_too(client):
    for sent, status in ((b"hello there\r\n\r\n", 400), (b"GET / HTTP/1.1\r\nLong: " + b"a" * 64_000, 431)):
        with connect(client, sent) as connection:
            assert (answer := reply(connection))[0] == status and answer[1]["error"]


def test_slow_clients_are_cut_off_and_hold_up_nobody(run):
    with serving(cnncli.load(run), seconds=0.7, waiting=2) as client, ExitStack() as stack:
        starts = b"", b"POST /predict HT", head(500), head(500) + b"part of it"
        silent, *slow = (stack.enter_context(connect(client, start)) for start in starts)
        assert client.post("/predict", content=png()).status_code == 200
        assert [reply(connection)[0] for connection in slow] == [408] * 3
        assert silent.recv(1) == b""


def test_waiting_requests_are_batched_and_each_gets_its_own_answer(run):
    model, images = Gated(run), [png(seed % 3, seed) for seed in range(4 * THREADS)]
    with serving(model) as client, ExitStack() as stack:
        occupy(client, model, stack)  # which shows too that a lone request waits for no other
        waiting = [stack.enter_context(connect(client, head(len(image)) + image)) for image in images]
        until(lambda: metric(client, "cnn_waiting_images") == len(images))
        model.gate.set()
        served = [reply(connection)[1] for connection in waiting]
    assert max(model.batches) == 4
    for answer, image in zip(served, images, strict=True):
        assert_same(answer, cnncli.load(run).predict(image)[0].to_json())


def test_a_full_server_says_503_and_drops_the_requests_of_those_who_left(run):
    model = Gated(run)
    with serving(model, waiting=2) as client, ExitStack() as stack:
        occupy(client, model, stack)
        stays, leaves = (stack.enter_context(connect(client, head(len(png())) + png())) for _ in range(2))
        until(lambda: metric(client, "cnn_waiting_images") == 2)
        refusal = client.post("/predict", content=png())
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
        assert_documented(client, refusal)
        leaves.close()
        until(lambda: metric(client, "cnn_waiting_images") == 1)
        model.gate.set()
        assert reply(stays)[0] == 200 and model.batches == [1]


def test_all_bodies_together_are_limited_and_their_room_comes_back(run):
    with serving(cnncli.load(run), megabytes=0.001) as client:
        with ExitStack() as stack:
            for _ in range(8):
                stack.enter_context(connect(client, head(1000) + bytes(999)))
            with connect(client, head(len(png())) + png()) as ninth:
                assert reply(ninth)[0] == 503
        until(lambda: client.post("/predict", content=png()).status_code == 200)


def test_a_model_that_fails_gives_500_and_the_server_goes_on(run):
    with serving(model := Gated(run)) as client:
        model.failure = MemoryError("no room")
        with ThreadPoolExecutor(2) as pool:
            failed = list(pool.map(lambda _: client.post("/predict", content=png()), range(2 * THREADS)))
        assert {(each.status_code, each.json()["error"]) for each in failed} == {(500, "The model failed: no room")}
        model.failure = None
        assert client.post("/predict", content=png()).status_code == 200


def test_metrics_count_requests_classes_and_strangers(run):
    with serving(cnncli.load(run)) as client:
        answers = [client.post("/predict", content=each).json() for each in (png(0), png(0, 1), png(2), STRANGER, b"x")]
        client.get("/made-up")
        assert answers[3]["unfamiliar"] and answers[3]["label"] is None
        expected = {
            'cnn_requests_total{route="/predict",status="200"}': 4,
            'cnn_requests_total{route="/predict",status="422"}': 1,
            'cnn_requests_total{route="other",status="404"}': 1,
            "cnn_request_duration_seconds_count": 4,
            'cnn_answers_total{label="cat"}': 2,
            'cnn_answers_total{label="dog"}': 0,
            'cnn_images_total{outcome="unreadable"}': 1,
            "cnn_unfamiliar_share": 0.25,
        }
        assert {sample: metric(client, sample) for sample in expected} == expected


def test_a_multi_label_model_gives_and_counts_each_label(run):
    model = Gated(run)
    model.card = replace(model.card, multi_label=True)
    with serving(model, {"thresholds": {"fox": 0}}) as client:
        response = client.post("/predict", content=png(0))
        assert response.json()["labels"] == ["cat", "fox"]
        assert [metric(client, f'cnn_answers_total{{label="{name}"}}') for name in model.classes] == [1, 0, 1]
        assert_documented(client, response)


def test_the_model_is_described(run, client):
    response = client.get("/model")
    assert response.json()["classes"] == ["cat", "dog", "fox"]
    assert (response.json()["preprocessing"]["height"], response.json()["limits"]["megabytes"]) == (12, 2)
    assert_documented(client, response)


def test_a_token_guards_all_but_health(run, monkeypatch):
    monkeypatch.setenv("CNN_TOKEN", "sesame")
    with serving(cnncli.load(run)) as client:
        assert {client.get(path).status_code for path in ("/", "/model", "/metrics", "/openapi.json")} == {401}
        refusal = client.post("/predict", content=png())
        assert client.get("/health", headers={"Host": "balancer.example"}).status_code == 200
        client.headers["Authorization"] = "Bearer sesame"
        assert (refusal.status_code, client.post("/predict", content=png()).status_code) == (401, 200)
        assert_documented(client, refusal)


def test_mistakes_are_refused_before_it_listens(run):
    assert "no class 'cow'" in cnn("serve", "--model", run.path, "--threshold", "cow=0.5", status=2).output
    assert "above 0" in cnn("serve", "--model", run.path, "--max-waiting", 0, status=2).output
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in cnn("serve", "--model", run.path, "--port", taken.getsockname()[1], status=2).output


def without(*packages):
    """An environment in which importing these fails."""
    for name in packages:
        Path("blocked").mkdir(exist_ok=True)
        Path("blocked", f"{name}.py").write_text("raise SystemExit('imported ' + __name__)")
    return os.environ | {"PYTHONPATH": os.pathsep.join([os.path.abspath("blocked"), os.environ.get("PYTHONPATH", "")])}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM that a process can handle")
def test_the_command_follows_its_rules_without_torch_and_sigterm_finishes_what_it_accepted(run):
    rules = ("--model", run.path, "--always-answer", "--tta", "--threshold", "fox=0.001")
    Path("white.png").write_bytes(STRANGER)
    with server_process(*CNN, "serve", *rules, env=without("torch")) as (process, client):
        with connect(client, head(len(STRANGER), "Expect: 100-continue")) as accepted:
            assert accepted.recv(100).startswith(b"HTTP/1.1 100")
            process.send_signal(signal.SIGTERM)
            with pytest.raises(httpx.TransportError):
                until(lambda: not client.get("/health"))
            accepted.sendall(STRANGER)
            served = reply(accepted)[1]
        assert (process.wait(30), process.stderr.read()) == (0, "")
    assert_same(served, cnn_json("predict", "white.png", *rules) | {"path": None})
    assert served["label"]


def test_a_bundle_serves_without_the_product(run):
    cnncli.export(run, bundle="service")
    command = sys.executable, "-m", "predictor.serving", "--min-confidence", 1
    with server_process(*command, cwd="service", env=without("cnncli", "torch")) as (_, client):
        answer = client.post("/predict", content=(image := png(1))).json()
        assert {client.get(path).status_code for path in ("/", "/docs", "/static/try.js", "/shared/dom.js")} == {200}
    assert_same(answer, cnncli.load(run).predict(image, min_confidence=1)[0].to_json())
    assert answer["label"] is None and np.argmax(list(answer["probabilities"].values())) == 1
