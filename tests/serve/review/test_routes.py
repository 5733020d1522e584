"""Servers with a store. Two applications in this process stand for two replicas."""

import io
import sqlite3
from contextlib import ExitStack

import numpy as np
import pytest
import sqlalchemy
from PIL import Image, PngImagePlugin
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from ap2serve.errors import OptionError
from ap2serve.http.app import create_app
from ap2serve.http.server import _check_store
from ap2serve.review.store import Store
from ap2serve.serving import reviews
from ap2serve.serving.settings import Settings
from tests.serve.decisive import decisive_bundle
from tests.serve.helpers import SAMPLE_FILES, assert_error, b64, encoded, eventually, serving


def distinct(count, start=0):
    """Files that differ, of one picture."""
    picture, files = Image.open(io.BytesIO(SAMPLE_FILES[0].read_bytes())), []
    for number in range(start, start + count):
        info = PngImagePlugin.PngInfo()
        info.add_text("comment", f"<script>{number}</script>")
        files.append(encoded(picture, pnginfo=info))
    return files


def predict(client, files, **options):
    response = client.post("/predict", json={"images": [b64(file) for file in files], **options})
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [one for family in families for one in family.samples if one.name == name]
    (value,) = (one.value for one in samples if labels.items() <= one.labels.items())
    return value


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """It accepts the picture of `distinct` at a `max_error` of 0.2, and cannot keep 0.001."""
    return decisive_bundle(tmp_path_factory.mktemp("models") / "mine/1")


@pytest.fixture
def start(models):
    def started(store, **changes):
        settings = {"models": (models,), "max_error": 0.2, "audit_share": 1, "device": "cpu", "threads": 1}
        return stack.enter_context(TestClient(create_app(Settings(store=str(store), **settings | changes))))

    with ExitStack() as stack:
        yield started


def test_a_broken_promise_stops_every_replica_until_it_is_lifted(start, location):
    first, second = start(location), start(location)
    answers = predict(first, distinct(20))
    assert {(one["decision"], one["audit"]) for one in answers} == {("accept", True)}
    model, version = (first.get("/review").json()["items"][0][field] for field in ("model", "version"))
    for one in answers:
        assert second.put(f"/review/{one['id']}", json={"label": None}).status_code == 200
    eventually(lambda: predict(first, distinct(1))[0]["decision"] == "review")
    for replica in (second, start(location)):
        (stopped,) = predict(replica, distinct(1), compare="ap1")
        assert stopped["decision"] == stopped["comparisons"]["ap1"]["decision"] == "review"
        assert "no longer keeps max_error=0.2" in stopped["review_reason"]
    assert metric(first, "ap2_acceptance_stopped", model=model, version=version) == 1
    assert metric(first, "ap2_audit_labels", measure="error") == 20
    assert metric(first, "ap2_audit_rate", measure="error", of="low") > 0.7
    assert first.delete(f"/review/stops/{model}/{version}").status_code == 204
    eventually(lambda: predict(second, distinct(1))[0]["decision"] == "accept")
    assert first.get("/review/status").json()["models"][0]["versions"][0]["stopped"] is None


def test_a_miss_rate_is_audited_too(start, tmp_path):
    client = start(tmp_path / "review.db", models=(), max_error=None)
    for one in predict(client, distinct(12), max_miss={"Bag": 0.05}):
        assert one["decision"] == "accept"
        client.put(f"/review/{one['id']}", json={"label": "Bag"})
    assert "no longer keeps max_miss=Bag:0.05" in predict(client, distinct(1))[0]["review_reason"]
    assert metric(client, "ap2_audit_rate", measure="miss", of="promised", **{"class": "Bag"}) == 0.05


def test_only_a_share_is_drawn_and_sending_again_draws_no_more(start, tmp_path):
    client, files = start(tmp_path / "review.db", audit_share=0.25), distinct(200)
    drawn = [one["id"] for one in predict(client, files) if one["audit"]]
    predict(client, files)
    client.post("/page/predict", content=distinct(1, 999)[0])
    assert 30 < len(drawn) < 70
    assert [item["id"] for item in client.get("/review?limit=999").json()["items"]] == drawn


def test_a_model_that_cannot_certify_yet_keeps_a_fair_sample(start, tmp_path):
    client = start(tmp_path / "review.db", audit_share=0, max_error=0.001)
    unsure, doubtful = (
        predict(client, distinct(1)),
        predict(client, [encoded(Image.new("L", (28, 28), 99))], max_error=0.01),
    )
    assert "cannot keep a max_error of 0.001" in unsure[0]["review_reason"]
    for one in unsure + doubtful:
        assert client.put(f"/review/{one['id']}", json={"label": "Bag"}).json() == {
            "id": one["id"],
            "label": "Bag",
        }
    with Store(str(tmp_path / "review.db")) as store:
        assert [row.fair for row in store.labelled()] == [True, False]


def test_a_request_s_own_promise_never_drops_the_server_s(start, tmp_path):
    def asked(server, **own):
        return start(tmp_path / "review.db", **server).post("/predict", params=own, content=distinct(1)[0])

    unkept, elsewhere = ({"max_error": None, "max_miss": {name: 0.01}} for name in ("Bag", "defect"))
    assert_error(asked(unkept, max_error=0.2), 400, "max_miss_unavailable", "server's --max-miss")
    assert_error(
        asked({"max_error": 0.001}, max_miss="Coat:0.5"), 400, "max_error_unavailable", "--max-error"
    )
    assert asked(elsewhere, max_error=0.2).json()["predictions"][0]["decision"] == "accept"


def test_the_routes(start, tmp_path, predictor, monkeypatch):
    monkeypatch.setattr(reviews, "_SYNC_S", 0.01)
    client, (png,) = start(tmp_path / "review.db", api_key=("key",)), distinct(1)
    assert_error(client.get("/review"), 401, "unauthorized")
    client.headers["X-API-Key"] = "key"
    picture = Image.open(io.BytesIO(png))
    client.post(
        "/predict", files=[("file", ("<b>\x7f.html", png)), ("file", ("a.tif", encoded(picture, "TIFF")))]
    )
    tensor = predictor._model.manifest.preprocessing.normalise(np.asarray(picture)[None, None])
    inputs = [{"name": "input", "datatype": "FP32", "shape": tensor.shape, "data": tensor.ravel().tolist()}]
    model = client.get("/models").json()["default"]
    assert client.post(f"/v2/models/{model}/infer", json={"inputs": inputs}).status_code == 200

    items = client.get("/review").json()["items"]
    assert [item["name"] for item in items] == ["<b>\\x7f.html", "a.tif", "image-0"]
    for item in items:
        shown = client.get(f"/review/{item['id']}/image")
        assert (shown.headers["content-type"], shown.headers["x-content-type-options"]) == (
            "image/png",
            "nosniff",
        )
        assert Image.open(io.BytesIO(shown.content)).convert("L").tobytes() == picture.tobytes()
        assert item["label"] == item["short_list"][0]

    def lease(reviewer):
        return [
            item["id"] for item in client.post("/review/lease", json={"reviewer": reviewer}).json()["items"]
        ]

    first, second, third = (item["id"] for item in items)
    assert (lease("a"), lease("b")) == ([first], [second])
    client.post(f"/review/{first}/skip")
    client.put(f"/review/{second}", json={"label": "Bag"})
    client.delete(f"/review/{third}")
    assert lease("a") == lease("b") == []
    client.delete(f"/review/{second}/label")
    assert lease("b") == [second]

    assert_error(client.put(f"/review/{third}", json={"label": "Bag"}), 404, "unknown_image")
    assert_error(client.put(f"/review/{first}", json={"label": "bag\0"}), 400, "unknown_label")
    assert_error(client.put(f"/review/{first}", json={"lable": "Bag"}), 400, "invalid_request", "label")
    assert_error(client.get("/review?limit=0"), 400, "invalid_request", "limit")
    assert_error(client.get("/review/%00/image"), 400, "invalid_request", "id")
    assert_error(client.delete(f"/review/stops/{model}/99"), 404, "unknown_model")


def test_a_server_with_no_store_says_so(server):
    assert_error(server.get("/review"), 404, "no_store", "--store")
    assert (server.predict()["id"], server.predict()["audit"]) == (None, None)


def test_a_store_is_not_opened_to_other_machines_by_oversight(tmp_path):
    with pytest.raises(OptionError, match="--no-auth"):
        _check_store(Settings(store=str(tmp_path / "review.db"), built_in_only=True))
    assert not list(tmp_path.iterdir())


def test_a_full_disk_fails_no_prediction(start, tmp_path, monkeypatch):
    client, pages = start(tmp_path / "review.db"), 1

    def limit_size(connection, *_):
        if isinstance(connection, sqlite3.Connection):
            connection.execute(f"PRAGMA max_page_count = {pages}").fetchall()

    monkeypatch.setattr(reviews, "_UNWRITTEN_BYTES", 200_000)
    sqlalchemy.event.listen(sqlalchemy.Pool, "checkout", limit_size)
    try:
        assert {one["decision"] for one in predict(client, distinct(60))} == {"accept"}
        assert metric(client, "ap2_store_up") == 0
        pages = 1_000_000
        lost = metric(client, "ap2_store_dropped_images_total", cause="unwritten")
        assert 0 < lost == 60 - metric(client, "ap2_store_images", state="audit") < 60
        assert metric(client, "ap2_store_up") == 1
    finally:
        sqlalchemy.event.remove(sqlalchemy.Pool, "checkout", limit_size)


def test_a_database_that_is_down_fails_no_prediction(start, postgresql, caplog):
    url = postgresql.new_database()
    running = start(url)
    postgresql.stop()
    try:
        late = start(url)
        (accepted,), (unknown,) = predict(running, distinct(1)), predict(late, distinct(1, 1))
        refusal = running.put(f"/review/{accepted['id']}", json={"label": "Bag"})
        assert metric(running, "ap2_store_up") == 0
    finally:
        postgresql.start()
    assert (accepted["decision"], unknown["decision"]) == ("accept", "review")
    assert_error(refusal, 503, "store_unavailable", f"postgresql://127.0.0.1:{postgresql.port}/")
    assert "store failing" in caplog.text
    assert "hunter2" not in refusal.text + repr([vars(record) for record in caplog.records])
    eventually(lambda: metric(late, "ap2_store_images", state="audit") == 2)
    assert predict(late, distinct(1))[0]["decision"] == "accept"


def test_a_label_survives_a_kill(tmp_path):
    """`make bench-store` does this twenty times under load, in both databases."""
    location = str(tmp_path / "review.db")
    with serving("--audit-share", 1, AP2_STORE=location) as server:
        id = server.predict()["id"]
        assert server.client.put(f"/review/{id}", json={"label": "Bag"}).status_code == 200
        server.process.kill()
    with Store(location) as store:
        assert [(row.id, row.label) for row in store.labelled()] == [(id, "Bag")]
