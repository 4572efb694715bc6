"""How quickly the labelling page answers in Chromium, on 10,000 and 100,000 images.

    python scripts/benchmarks/labelling_speed.py PHOTOS [COUNT ...]

First the command itself is started on PHOTOS, with an empty cache and then again. After that the heap is links to those
images, repeated, with made-up features, whose values do not bear on the time. The second row of each size is measured
after the model has labelled four fifths, so that the file is large.
"""

import os
import re
import shutil
import subprocess
import sys
import threading
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from measure import CNN, scratch, show
from playwright.sync_api import sync_playwright

from cnncli.config.data import Data
from cnncli.data.origins import Origin
from cnncli.data.tree import find_images
from cnncli.labelling.file import Label
from cnncli.labelling.opening import open_session
from cnncli.labelling.records import Answer
from cnncli.runtime.web.server import Server
from cnncli.web.labelling import labelling_app

CLASSES, SCREENS = 10, 20
OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]

# Milliseconds from Enter until the new suggestions are drawn, and until their pictures are; and for an arrow key.
CONFIRM = """async () => {
  const frame = () => new Promise(requestAnimationFrame);
  const press = (key) => document.activeElement
    .dispatchEvent(new KeyboardEvent("keydown", {key, code: key, bubbles: true}));
  const first = () => document.querySelector(".tile");
  const [old, started] = [first(), performance.now()];
  press("Enter");
  while (first() === old) await frame();
  const suggested = performance.now();
  await Promise.all([...document.querySelectorAll(".tile")].map((tile) => tile.settled));
  const pictured = performance.now();
  await new Promise((resolve) => setTimeout(resolve, 400));
  const moving = performance.now();
  press("ArrowRight");
  await frame();
  return [suggested - started, pictured - started, performance.now() - moving];
}"""


def start_up(page, data, folder):
    """Seconds from the command until the page is there, until it shows groups, and until all features are done."""
    command = [*CNN, "label", data, "--set", "data.labels=none", "--labels", folder / "labels.csv", "--port", "0"]
    environment, started, times = os.environ | {"CNN_CACHE_DIR": str(folder)}, time.perf_counter(), []
    with subprocess.Popen([*command, "--no-browser"], stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            page.goto(next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line))))
            for selector, state in (("h1", "visible"), (".group", "visible"), (".features", "detached")):
                page.wait_for_selector(selector, state=state, timeout=0)
                times.append(f"{time.perf_counter() - started:.1f} s")
        finally:
            server.kill()
    return times


def prepared(photos, count, folder):
    (folder / "heap").mkdir()
    for number, photo in enumerate(islice(cycle(photos), count)):
        (folder / "heap" / f"{number}{photo.suffix}").symlink_to(photo)
    started = time.perf_counter()
    session = open_session(Data(path=str(folder / "heap")), folder / "labels.csv")
    seconds, rng = time.perf_counter() - started, np.random.default_rng(0)
    kinds, centres = rng.integers(0, CLASSES, count), rng.normal(size=(CLASSES, 384))
    for rows in np.array_split(np.arange(count), count // 2000 + 1):
        session.pool.space.add(rows, [(centres[kinds[rows]] + 3 * rng.normal(size=(len(rows), 384))).astype("f4")])
    session.answer([Answer(session.pool.ids[n], (session.ledger.add_class(f"class {kinds[n]}"),)) for n in range(200)])
    return session, seconds


def measure(page, count, session, seconds):
    page.reload()
    page.get_by_role("button", name="Label", exact=True).click()
    times = []
    for _ in range(SCREENS):
        page.wait_for_selector(".actions .primary[aria-disabled=false]")
        times.append(page.evaluate(CONFIRM))
    figures = [f"{np.median(column):.0f} ({max(column):.0f})" for column in np.transpose(times)]
    show(f"{count:,}", f"{len(session.ledger.file.labels):,}", f"{seconds:.1f} s", *figures)


if __name__ == "__main__":
    photos = [Path(path).resolve() for path in find_images([sys.argv[1]])]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        show(f"{len(photos):,} images", "The page", "Groups", "All features")
        with scratch() as folder, browser.new_page() as page:
            for cache in ("Empty cache", "Again"):
                show(cache, *start_up(page, sys.argv[1], folder))
        show("")
        show(
            "Images", "Rows in the file", "Opening", "Suggestions, ms: median (most)", "Their pictures", "An arrow key"
        )
        for count in map(int, sys.argv[2:] or (10_000, 100_000)):
            with scratch() as folder, browser.new_page(viewport={"width": 1440, "height": 900}) as page:
                session, seconds = prepared(photos, count, folder)
                server = Server()
                threading.Thread(target=server.run, args=[labelling_app(session)], daemon=True).start()
                page.goto(server.url)
                measure(page, count, session, seconds)
                rest = np.flatnonzero(session.ledger.unlabelled)[-count * 8 // 10 :].tolist()
                with session.ledger.editing():
                    session.ledger.write(dict.fromkeys(rest, Label(("class 0",), Origin.MODEL)))
                measure(page, count, session, seconds)
                server.stop()
