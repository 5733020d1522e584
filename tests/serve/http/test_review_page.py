"""The review page, in headless Chromium, on a server with a store."""

import time

import pytest
from playwright.sync_api import expect

from ap2serve.review.store import Store
from tests.serve.decisive import CLASSES
from tests.serve.helpers import SAMPLES, serving
from tests.serve.http.browser import PHONE
from tests.serve.review.stores import NO_LIMITS, entry

PAGE, MARKUP = "/static/review.html", "<img src=x onerror=alert(1)>"
MANY = [f"bird {number}" for number in range(997)] + ["Émeu", "emeu chick", MARKUP]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "review.db"
    with serving("--store", path, key="secret") as server, Store(str(path)) as store:
        yield server, store


@pytest.fixture
def slow():
    return False


@pytest.fixture
def desk(running, visit):
    """Stores an image for each dict of changes, and opens the page."""
    server, store = running

    def opened(*rows, path=PAGE):
        usual = {
            "model": "fashion-mnist",
            "version": 2,
            "classes": CLASSES,
            "audit": False,
            "accepted": False,
        }
        usual |= {"answer": "Bag", "short_list": ["Bag", "Coat"]}
        entries = [entry(SAMPLES[0] + b"%d" % time.time_ns(), **usual | row) for row in rows]
        store.add(entries, *NO_LIMITS)
        ids.extend(one.id for one in entries)
        return visit(server, path, PHONE).give_key("secret"), entries

    ids = []
    yield opened
    for id in ids:
        store.delete(id)


def labels(running):
    return {row.name: row.label for row in running[1].labelled()}


def press(tab, key, then):
    expect(tab["#desk"]).to_have_attribute("aria-busy", "false")
    tab.page.keyboard.press(key)
    expect(tab["#about"] if then.endswith(".png") else tab["#done"]).to_contain_text(then)


def test_keys_label_undo_and_skip_and_an_audit_comes_first_with_no_answer(desk, running):
    tab, _ = desk({"name": f"{MARKUP}.png"}, {"name": "b.png"}, {"name": "audit.png", "audit": True})
    expect(tab["#about"]).to_contain_text("audit.png")
    expect(tab["#labels bdi"]).to_have_text(CLASSES)
    expect(tab[".likely"]).to_have_count(0)
    expect(tab["#left"]).to_have_text("3 left")
    expect(tab["#notices"]).to_contain_text("fashion-mnist v2 is unchecked")
    press(tab, "2", f"{MARKUP}.png")
    expect(tab["#labels bdi"]).to_have_text(
        ["Bag", "Coat", *(c for c in CLASSES if c not in ("Bag", "Coat"))]
    )
    expect(tab["#notices"]).to_be_empty()
    tab.expect_on_screen("#picture", "#left", "#undo", "#none", ".likely")
    press(tab, "2", "b.png")
    assert labels(running) == {"audit.png": CLASSES[1], f"{MARKUP}.png": CLASSES[1]}
    press(tab, "u", f"{MARKUP}.png")
    expect(tab["#left"]).to_have_text("2 left")
    press(tab, "n", "b.png")
    press(tab, "s", "was skipped")
    press(tab, "u", "b.png")
    tab[".likely"].click()
    expect(tab["#done"]).to_have_text("Nothing is left to review.")
    assert labels(running) == {"audit.png": CLASSES[1], f"{MARKUP}.png": None, "b.png": "Bag"}


def test_a_search_among_many_classes_and_a_label_that_is_not_saved(desk, running):
    birds = {"model": "birds", "classes": MANY, "short_list": ["bird 7", MARKUP]}
    tab, _ = desk(birds | {"name": "a.png"}, birds | {"name": "b.png"})
    expect(tab["#others"]).to_contain_text("990 more")
    with tab.replying("**/review/*", lambda route: route.abort()):
        tab.page.keyboard.press("2")
        expect(tab["#error"]).to_contain_text("That was not saved")
    press(tab, "2", "b.png")
    tab.page.keyboard.type("/EMEU")
    expect(tab["#labels bdi"]).to_have_text(["Émeu", "emeu chick"])
    press(tab, "Enter", "Nothing is left")
    assert labels(running) == {"a.png": MARKUP, "b.png": "Émeu"}


def test_another_reviewer_gets_other_pictures_and_a_reload_keeps_ones_own(desk, running):
    tab, _ = desk(*({"name": f"{number}.png"} for number in range(3)))
    expect(tab["#about"]).to_contain_text("0.png")
    other = running[0].post("/review/lease", json={"reviewer": "other", "limit": 9}).json()["items"]
    assert [item["name"] for item in other] == ["2.png"]
    tab.page.reload()
    expect(tab["#about"]).to_contain_text("0.png")


def test_the_first_page_leads_to_the_figures_and_the_notice_of_a_broken_promise(desk, running):
    tab, audits = desk(*[{"audit": True, "accepted": True}] * 12, path="/")
    for k, one in enumerate(audits):
        running[1].label(one.id, "Coat" if k > 2 else "Bag")
    tab.settle()["#review"].click()
    expect(tab["#notices"]).to_contain_text("fashion-mnist v2 is broken")
    expect(tab["#audits dl > div"].last).to_contain_text("75.0%")
    expect(tab["#audits dl > div"].last).to_contain_text("from 9 of 12 audits. Promised: at most 2%.")
