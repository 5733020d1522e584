"""The web page and /docs, in headless Chromium."""

import json
import os
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.serve.helpers import BUNDLE, SAMPLE_FILES, SAMPLES, copy_bundle, encoded, serving
from tests.serve.houses import HOUSES

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        required = os.environ.get("CI") or os.environ.get("AP2_REQUIRE_BROWSER")
        (pytest.fail if required else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if it throws, breaks its security policy or asks another host."""
    context, problems = browser.new_context(), []

    def open_page(server, path="/", width=1100):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "console", lambda message: "Security Policy" in message.text and problems.append(message.text)
        )
        own = (server.url, "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
        page.goto(server.url + path)
        return page

    yield open_page
    context.close()
    assert problems == []


def expect_answer(page, prediction):
    expect(page.locator("#entropy")).to_have_text(f"{prediction['entropy']:.3f} nats")
    expect(page.locator("#label")).to_have_text(prediction["label"])


def upload(page, name, content, selector="#file"):
    page.locator(selector).set_input_files(
        {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    )


def test_samples_and_sliders_by_keyboard(visit, server, expected):
    page = visit(server)
    expect_answer(page, expected[0])
    expect(page.locator("#methods th")).to_contain_text(["Class", "AP1", "AP2", "MC-100"])
    expect(page.locator("#methods small")).to_contain_text([" ms"] * 3)
    expect(page.locator("#set bdi")).to_have_text(expected[0]["prediction_set"])
    expect(page.locator("#classes tr").first).to_contain_text(f"{100 * expected[0]['confidence']:.1f}% ±")

    page.locator("#file").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect_answer(page, expected[1])
    for key in ["Tab"] * (len(SAMPLES) - 1) + ["End"]:
        page.keyboard.press(key)
    upside_down = encoded(Image.open(SAMPLE_FILES[1]).rotate(180))
    expect_answer(page, server.predict(upside_down))
    for key in ("Tab", "End"):
        page.keyboard.press(key)
    expect_answer(page, server.predict(upside_down, input_variance=0.09))
    expect(page.locator("#set")).to_have_text("not fitted under noise")


def test_choosing_dropping_and_pasting_on_a_phone(visit, server, expected):
    page = visit(server, width=340)
    expect_answer(page, expected[0])
    upload(page, "white.heic", encoded(Image.new("RGB", (64, 48), "white"), "HEIF"))
    expect(page.locator("#unfamiliar")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340

    upload(page, "notes.txt", b"no picture here")
    expect(page.get_by_role("alert")).to_contain_text("notes.txt is not an image")
    expect(page.locator("#result")).to_be_hidden()

    for k, event in [
        (1, "DragEvent('drop', {dataTransfer: t})"),
        (2, "ClipboardEvent('paste', {clipboardData: t})"),
    ]:
        script = "const t = new DataTransfer(); t.items.add(new File([new Uint8Array(bytes)], 'a.png'));"
        page.evaluate(f"bytes => {{ {script} document.dispatchEvent(new {event}); }}", list(SAMPLES[k]))
        expect_answer(page, expected[k])
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_key_a_cropping_model_and_names_that_look_like_markup(visit, tmp_path):
    manifest = json.loads((BUNDLE / "manifest.json").read_text("utf-8"))
    changes = {"name": MARKUP, "classes": [f"{MARKUP}{k}" for k in range(10)]}
    bundle = copy_bundle(tmp_path / "1", preprocessing=manifest["preprocessing"] | {"resize": 32}, **changes)
    with serving("--models", bundle, key="secret") as server:
        page = visit(server)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect_answer(page, server.predict(SAMPLES[0]))
        upload(page, MARKUP, SAMPLES[1])
        expect(page.locator("#caption")).to_contain_text(MARKUP)
        expect_answer(page, server.predict(SAMPLES[1]))
        assert page.locator("img[src=x]").count() == 0
        page.close()


def test_a_server_of_regression_models_says_so(visit):
    with serving("--models", HOUSES) as server:
        page = visit(server)
        expect(page.get_by_role("alert")).to_contain_text("take rows of numbers")
        page.close()


def test_an_upload_from_the_docs(visit, server, expected):
    page = visit(server, "/docs")
    page.get_by_text("/predict", exact=True).first.click()
    upload(page, "a.png", SAMPLES[0], "input[type=file]")
    with page.expect_response("**/predict*") as answered:
        page.get_by_role("button", name="Execute").click()
    assert answered.value.json()["predictions"][0]["label"] == expected[0]["label"]
