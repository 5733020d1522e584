"""Other origins, and a path prefix."""

import httpx
import pytest
from click.testing import CliRunner

from ap2serve.cli import main
from tests.serve.helpers import NO_SAMPLE_LIMIT, SAMPLES, assert_error, eventually, serving

ORIGIN = {"Origin": "https://shop.example"}
ALLOWED = "Access-Control-Allow-Origin"


@pytest.fixture(scope="module")
def proxied():
    flags = ("--cors-origin", "https://Shop.example:443/,http://other.example", "--root-path", "ml/vision/")
    with serving(*flags, "--max-queue", 1, *NO_SAMPLE_LIMIT, key="key") as running:
        yield running


def test_no_other_origin_is_allowed_by_default(server):
    assert ALLOWED not in server.post("/predict", content=SAMPLES[0], headers=ORIGIN).headers


def test_a_named_origin_can_ask_without_a_key_and_read_every_reply(proxied):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with httpx.Client(base_url=proxied.url, headers=ORIGIN, trust_env=False) as browser:
        replies = [browser.options("/predict", headers=asking), browser.post("/predict")]
        browser.headers.update(proxied.headers)
        replies += [browser.post("/predict", content=image) for image in (SAMPLES[0], b"")]
        with proxied.endless_request():
            eventually(lambda: proxied.metric("ap2_queue_depth") == 1)
            replies.append(browser.post("/predict", content=SAMPLES[0]))
        eventually(lambda: proxied.metric("ap2_queue_depth") == 0)
        stranger = browser.options("/predict", headers=asking | {"Origin": "https://shop.example.org"})
    assert [reply.status_code for reply in replies] == [200, 401, 200, 400, 503]
    assert {reply.headers[ALLOWED] for reply in replies} == {ORIGIN["Origin"]}
    assert "Retry-After" in replies[-1].headers["Access-Control-Expose-Headers"]
    assert ALLOWED not in stranger.headers


@pytest.mark.parametrize("prefix", ["", "/ml/vision"], ids=["taken off by the proxy", "passed on"])
def test_routes_keys_and_redirects_hold_under_a_prefix(proxied, prefix):
    assert proxied.post(f"{prefix}/predict", content=SAMPLES[0]).status_code == 200
    assert proxied.get(f"{prefix}/models/?a=1").headers["Location"] == "/ml/vision/models?a=1"
    with httpx.Client(base_url=proxied.url, trust_env=False) as stranger:
        for path in ("/", "/docs", "/static/page.js", "/static/swagger-ui.css", "/healthz"):
            assert stranger.get(prefix + path).status_code == 200
        assert stranger.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/ml/vision"}]
        assert stranger.get("/ml/vision").headers["Location"] == "/ml/vision/"
        assert_error(stranger.get(f"{prefix}/models"), 401, "unauthorized")


@pytest.mark.parametrize("flags", [("--cors-origin", "shop.example"), ("--root-path", "https://a.example/b")])
def test_a_value_that_could_never_match_is_refused(flags):
    result = CliRunner().invoke(main, ["serve", *flags])
    assert (result.exit_code, f"{flags[0]} takes" in result.output) == (1, True)
