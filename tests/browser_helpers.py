"""A real Chromium for the tests of pages."""

import os
import shutil

import pytest
from platform_helpers import IS_WINE
from playwright.sync_api import expect, sync_playwright

_OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_OFFLINE += ["--disable-component-update", "--disable-sync"]
_FAKE_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if IS_WINE:
        pytest.skip("Playwright does not start under Wine")
    with sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path)
        if not (program := next(filter(None, map(shutil.which, names)), None)):
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up("the pages are not tested without Chromium; install it, or run `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=program, args=_OFFLINE + _FAKE_CAMERA)
