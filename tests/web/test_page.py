"""The labelling page in Chromium."""

import threading
from pathlib import Path

import pytest
from browser_helpers import browser  # noqa: F401
from labelling_helpers import heap, labelled, make_ready, play, rows_of, session_on, truth
from playwright.sync_api import expect

from cnncli.runtime.web.server import Server
from cnncli.web.labelling import labelling_app


@pytest.fixture
def visit(browser):  # noqa: F811
    """Serve a session, and open its page. A script error, or a request to another host, fails the test."""
    servers, contexts, faults = {}, [], []

    def visit(session, **options):
        if session not in servers:
            servers[session] = server = Server()
            threading.Thread(target=server.run, args=[labelling_app(session)], daemon=True).start()
        url = servers[session].url
        contexts.append(browser.new_context(**{"viewport": {"width": 1100, "height": 620}} | options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        return page

    yield visit
    for each in contexts:
        each.close()
    for server in servers.values():
        server.stop()
    assert not faults


def names_on(page):
    """The files on the screen, once it can be confirmed."""
    expect(page.locator(".actions .primary")).to_have_attribute("aria-disabled", "false")
    return page.locator(".tile").evaluate_all("tiles => tiles.map(tile => tile.title)")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def expect_labelled(page, count):
    expect(page.locator("#progress .line").first).to_have_text(f"Labelled{count}")


def started(**options):
    return play(session_on(heap(on_disk=True), **options), 1, 6)


def test_from_a_heap_to_the_train_command_on_the_keyboard(visit):
    session = session_on(heap(150, on_disk=True), is_ready=False)
    page = visit(session)
    expect(page.get_by_text("Looking at your images")).to_be_visible()
    make_ready(session)
    expect(page.locator(".group")).to_have_count(12)
    left_out = page.locator(".group button.frame").first
    left_out.click()
    left_out, known = left_out.get_attribute("title"), set()
    for group in page.locator(".group").all()[:8]:
        kind = truth(group.locator("button.frame").first.get_attribute("title"))
        page.keyboard.type(f"{kind[0] if kind in known else kind}\n")  # a known name completes itself
        expect(group).to_contain_class("named")
        known.add(kind)
    assert left_out not in rows_of() and len(known) == 3
    press(page, *["Enter"] * 4)

    names, before = names_on(page), len(rows_of())
    press(page, "Enter")
    expect_labelled(page, before + len(names))
    assert not set(names_on(page)) & set(rows_of())

    page.get_by_role("button", name="Finish").click()
    page.get_by_role("button", name="80%").click()
    page.get_by_role("button", name=f"Accept {session.confident(0.8, 1).total} suggestions").click()
    expect(page.get_by_role("button", name="Take back")).to_be_visible()
    expect(page.locator("code")).to_have_text("cnn train labels.csv")
    assert all(row["label"] == truth(name) for name, row in rows_of().items())
    assert sum(row["origin"] == "model" for row in rows_of().values()) > 50


def test_exceptions_are_corrected_with_keys_and_clicks_and_undone(visit):
    session = started()
    page, second = visit(session), session.ledger.classes[1]
    names = names_on(page)
    press(page, "2", "x", "s", "n")
    page.keyboard.type("owl\n")
    expect(page.locator(".tile").nth(3)).to_contain_text("owl")
    page.locator(".tile").nth(5).click()
    page.locator(".tile").nth(7).click(modifiers=["Shift"])
    press(page, "4", "z")
    expect(page.get_by_role("dialog", name="Zoom")).to_contain_text(names[8])
    press(page, "ArrowRight", "4", "Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.keyboard.down("Enter")
    expect_labelled(page, 6 + len(names) - 2)
    names_on(page)
    page.keyboard.down("Enter")  # still held, which must not confirm the new screen
    page.keyboard.up("Enter")
    names_on(page)
    rows = rows_of()
    assert len(rows) == 6 + len(names) - 1 and names[2] not in rows and rows[names[1]]["origin"] == "unusable"
    assert [rows[names[n]]["label"] for n in (0, 3, 4, 5, 6, 7, 9)] == [second, "owl", truth(names[4]), *["owl"] * 4]

    press(page, "u", "Control+z")
    expect_labelled(page, 6 + 5)
    assert names_on(page) == names and names[9] not in rows_of()
    press(page, "m")
    expect(page.get_by_role("heading", name="More like this")).to_be_visible()
    assert {truth(name) for name in names_on(page)} == {truth(names[9])}


def test_labelled_data_opens_on_its_wrong_labels_and_classes_can_be_merged(visit):
    samples = labelled(heap(on_disk=True))
    samples[0] = samples[0]._replace(labels=("fox",))
    page = visit(session_on(samples), color_scheme="dark")
    assert names_on(page) == ["photos/0_cat.png"]
    expect(page.get_by_role("option", name="fox, Looks like cat")).to_be_focused()
    press(page, "y", "Enter")
    expect(page.get_by_text("Nothing to review")).to_be_visible()
    page.get_by_role("button", name="Options for fox").click()
    page.keyboard.type("dog\n")
    expect(page.get_by_role("button", name="dog, 60 images")).to_be_visible()
    assert rows_of()["photos/0_cat.png"]["label"] == "cat" and rows_of()["photos/2_fox.png"]["label"] == "dog"


def test_several_labels_by_touch_on_a_tablet(visit):
    page = visit(started(), viewport={"width": 820, "height": 1100}, has_touch=True)
    names_on(page)
    page.get_by_label("Several labels").tap()
    expect(page.get_by_text("Number keys add and remove classes")).to_be_visible()
    names, tiles = names_on(page), page.locator(".tile")
    expect(tiles.last).to_be_in_viewport(ratio=1)
    tiles.nth(0).tap()
    tiles.nth(1).tap()
    other = page.locator("button.class").last
    other.tap()
    expect_labelled(page, 8)
    assert rows_of()[names[1]]["label"] == f"{truth(names[1])};{other.get_attribute('title')}"


def test_two_tabs_and_an_edit_of_the_file_lose_nothing(visit):
    session = started()
    one, other = visit(session), visit(session)
    names = names_on(one)
    assert names_on(other) == names
    press(one, "3")
    expect_labelled(one, 7)
    older = Path("labels.csv").read_text()
    press(other, "Enter")
    expect(other.get_by_text("1 image got another label elsewhere")).to_be_visible()
    assert rows_of()[names[0]]["label"] == session.ledger.classes[2] != truth(names[0])
    Path("labels.csv").write_text(older)
    one.get_by_role("button", name="Put them back").click()
    expect(one.get_by_role("alert")).to_be_empty()
    assert len(rows_of()) == 6 + len(names)


def test_a_save_that_fails_says_so_and_shows_nothing_as_saved(visit):
    page = visit(started())
    names, sound = names_on(page), Path("labels.csv").read_text()
    Path("labels.csv").write_text(sound + '"open')
    press(page, "Enter")
    expect(page.get_by_role("alert")).to_contain_text("Not saved")
    expect(page.locator(".tile[data-kind=suggested]")).to_have_count(len(names))
    Path("labels.csv").write_text(sound)
    assert names_on(page) == names
    press(page, "Enter")
    expect_labelled(page, 6 + len(names))
    expect(page.get_by_role("alert")).to_be_empty()


def test_without_features_the_page_says_why_and_still_labels(visit):
    session = session_on(heap(12, on_disk=True), is_ready=False)
    session.pool.failure = "The download failed. You can:\n  - connect"
    page = visit(session)
    expect(page.get_by_role("alert")).to_contain_text("The download failed. The terminal says more.")
    expect(page.get_by_text("No groups to name")).to_be_visible()
    page.get_by_role("button", name="Go on to labelling").click()
    first = names_on(page)[0]
    press(page, "n")
    page.keyboard.type("cat\n")
    expect_labelled(page, 1)
    assert rows_of() == {first: {"file": first, "label": "cat", "origin": "random"}}


def test_names_stay_text_and_every_control_has_one(visit):
    markup = "<img src=x onerror=alert(1)>"
    session = play(session_on(heap(12, ["a&amp'b", "dog"], on_disk=True)), 1, 4)
    session.ledger.rename_class("dog", markup)
    page = visit(session)
    assert "a&amp'b" in map(truth, names_on(page))
    expect(page.get_by_role("option", name=markup).first).to_contain_text(markup)
    assert page.locator("img[src=x]").count() == 0
    lines = page.locator("body").aria_snapshot().splitlines()
    controls = [line.strip(" -'") for line in lines if line.strip(" -'").startswith(("button", "option", "checkbox"))]
    assert len(controls) > 20 and all('"' in control for control in controls)
