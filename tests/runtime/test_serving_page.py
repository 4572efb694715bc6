"""The server's pages in Chromium."""

import re
from contextlib import ExitStack
from dataclasses import replace

import pytest
from browser_helpers import browser  # noqa: F401
from PIL import Image
from playwright.sync_api import expect
from serving_helpers import Gated, encoded, metric, png, serving, until

HAND_OVER = """([kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "given.png"));
  const Event = kind === "drop" ? DragEvent : ClipboardEvent;
  document.dispatchEvent(new Event(kind, { dataTransfer: data, clipboardData: data }));
}"""


@pytest.fixture
def visit(browser):  # noqa: F811
    """Serve a model, and open a page. A script error, or a request to another host, fails the test."""
    faults = []

    def visit(model, path="/", **rules):
        client = stack.enter_context(serving(model, rules))
        page, url = stack.enter_context(browser.new_context()).new_page(), str(client.base_url)
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.removeprefix("blob:").startswith(url) or faults.append(sent.url))
        page.goto(url + path)
        return page, client

    with ExitStack() as stack:
        yield visit
    assert not faults


def choose(page, content):
    page.locator("input[type=file]").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": content})


def test_a_picture_is_chosen_dropped_or_pasted(run, visit):
    model = Gated(run)
    model.card = replace(model.card, classes=["cat", "<b>dog</b>", "fox"])
    page, _ = visit(model)
    verdict = page.locator("#verdict")
    choose(page, png(2))
    expect(verdict).to_have_text("fox")
    shown = page.locator("progress").evaluate_all("bars => bars.map(bar => [bar.ariaLabel, bar.value])")
    assert shown == [[name, pytest.approx(share)] for name, share in model.predict(png(2))[0].top(None).items()]
    for kind, content, words in (
        ("drop", png(0), "cat"),
        ("paste", png(1), "<b>dog</b>"),
        ("drop", encoded(Image.new("RGB", (16, 16), "white")), "Unfamiliar"),
        ("paste", b"words", "No answer"),
    ):
        page.evaluate(HAND_OVER, [kind, list(content)])
        expect(verdict).to_have_text(words)
    expect(page.locator("#reason")).to_have_text("not a known image format")


def test_the_camera_is_answered_frame_by_frame_until_it_is_stopped(run, visit):
    page, client = visit(Gated(run), always_answer=True)
    page.get_by_role("button", name="Use the camera").click()
    expect(page.locator("#verdict")).to_have_text("dog")  # the fake camera is mostly green
    until(lambda: page.wait_for_timeout(20) or metric(client, 'cnn_answers_total{label="dog"}') >= 3)
    track = page.evaluate_handle("document.querySelector('video').srcObject.getTracks()[0]")
    page.get_by_role("button", name="Stop the camera").click()
    assert track.evaluate("track => track.readyState") == "ended"
    expect(page.locator("#verdict")).to_have_text("No picture yet")


def test_the_api_docs_list_the_routes_and_call_them(run, visit):
    page, _ = visit(Gated(run), "/docs")
    expect(page.locator("h2:has(.method)")).to_have_text(["POST/predict", "GET/model", "GET/health", "GET/metrics"])
    expect(page.get_by_role("cell", name="Prediction or list of (Prediction or Unreadable)")).to_be_visible()
    choose(page, png(1))
    predict = page.get_by_role("region", name="POST /predict")
    predict.get_by_role("button", name="Send").click()
    expect(predict.get_by_role("status")).to_have_text(re.compile(r'^200.*"label": "dog"', re.S))
