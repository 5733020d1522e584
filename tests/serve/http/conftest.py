import os
import shutil

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def page():
    """One for all tests, since opening a tab costs more than most of them do."""
    from playwright.sync_api import sync_playwright

    if not CHROMIUM:
        required = os.environ.get("CI") or os.environ.get("AP2_REQUIRE_BROWSER")
        (pytest.fail if required else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()


@pytest.fixture
def slow():
    return True


@pytest.fixture
def visit(page, slow):
    """Opens an address, and fails the test if the page throws, breaks its security policy or asks another host."""
    from tests.serve.http.browser import DESKTOP, Tab

    problems, own = [], ["data:", "blob:"]
    watchers = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: "Security Policy" in message.text and problems.append(message.text),
        "request": lambda request: request.url.startswith(tuple(own)) or problems.append(request.url),
    }
    for event, watcher in watchers.items():
        page.on(event, watcher)
    tab = Tab(page, slow)

    def open_address(server, path="/", size=DESKTOP):
        own.append(server.url)
        page.set_viewport_size(size)
        page.goto(server.url + path)
        return tab

    yield open_address
    page.evaluate("sessionStorage.clear()")
    page.unroute_all(behavior="ignoreErrors")
    for event, watcher in watchers.items():
        page.remove_listener(event, watcher)
    assert problems == []
