"""Decisions over HTTP, and the labels that come back for them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ap2serve.serving.feedback import Feedback, judge
from ap2serve.serving.metrics import Metrics
from ap2serve.tasks import open_bundle
from ap2serve.tasks.classification import Classification
from tests.serve.decisive import CLASSES, RELEASED, RULE, decisive_bundle
from tests.serve.helpers import SAMPLES, assert_error, b64, serving

IMAGES = [b64(sample) for sample in SAMPLES]  # one of each class, in order
GOOD = {"label": "Coat", "decision": "accept", "prediction_set": ["Coat"]}
OPTIONS = {"max_error": 0.02, "coverage": 0.9}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    sure = RULE | {"trials": [[0, False, 0, 1, 1, 1]] * 1000}  # so that a max_miss can join the max_error
    decisive_bundle(
        models / "shop/1", decisions={"ap2": sure, "ap1": RULE | {"max_errors": [0.03, 0.05, 0.2]}}
    )
    shutil.copytree(RELEASED, models / "older/1")
    with serving("--models", models, "--default-model", "shop", "--max-error", 0.01) as running:
        yield running


def predict(server, **options):
    return server.post("/predict", json={"images": IMAGES, **options}).raise_for_status().json()


def counters(server):
    lines = server.get("/metrics").text.splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if line.startswith(("ap2_feedback", "ap2_promise")))
    return {series: float(value) for series, value in pairs if "tolerated" not in series}


def test_the_default_applies_where_it_can_and_the_log_says_where_not(server):
    assert predict(server)["options"]["max_error"] == 0.01
    assert predict(server, max_error=0.2)["options"]["max_error"] == 0.2
    for options in ({"model": "older"}, {"method": "ap1"}, {"method": "mc-2"}, {"calibration": "none"}):
        reply = predict(server, **options)
        assert reply["options"]["max_error"] is reply["predictions"][1]["decision"] is None
    causes = {(e["model"], e["method"]): e["cause"] for e in server.events("no decisions by default")}
    assert causes.keys() == {("older", "ap1"), ("older", "ap2"), ("shop", "ap1")}
    assert "ap2 calibrate" in causes["older", "ap2"] and "0.03 at the lowest" in causes["shop", "ap1"]
    refused = server.post("/predict?model=older&max_error=0.01", content=SAMPLES[0])
    assert_error(refused, 400, "max_error_unavailable", "ap2 calibrate")
    lowest = {model["name"]: model["lowest_max_error"] for model in server.get("/models").json()["models"]}
    assert lowest == {"older": {}, "shop": {"ap1": 0.03, "ap2": 0.01}}


@pytest.mark.parametrize("parameters", [{}, {"max_error": 0.2, "coverage_per_class": True}])
def test_v2_gives_the_same_and_decisions_are_counted(server, parameters):
    wanted = predict(server, **parameters)["predictions"]
    before = {word: server.metric("ap2_decisions_total", decision=word) for word in ("accept", "review")}
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(IMAGES)], "data": IMAGES}
    reply = server.post("/v2/models/shop/infer", json={"inputs": [tensor], "parameters": parameters}).json()
    outputs = {output["name"]: output["data"] for output in reply["outputs"]}
    assert outputs["decision"] == [p["decision"] for p in wanted]
    assert outputs["prediction_set"] == [name in p["prediction_set"] for p in wanted for name in CLASSES]
    for word, count in before.items():
        assert server.metric("ap2_decisions_total", decision=word) - count == outputs["decision"].count(word)


def test_max_miss_comes_back_as_feedback_by_every_route(server):
    reply = predict(server, max_miss={"Shirt": 0.2, "Coat": 0.2})
    assert reply["options"]["max_miss"] == {"Shirt": 0.2, "Coat": 0.2}
    assert reply["options"]["max_error"] == 0.01
    decisions = [p["decision"] for p in reply["predictions"]]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(IMAGES)], "data": IMAGES}
    v2 = server.post(
        "/v2/models/shop/infer?max_miss=Shirt:0.2&max_miss=Coat:0.2", json={"inputs": [tensor]}
    ).json()
    assert v2["parameters"]["max_miss"] == "Shirt:0.2,Coat:0.2"
    assert next(output["data"] for output in v2["outputs"] if output["name"] == "decision") == decisions
    missed = sum(p["decision"] == "accept" and p["label"] != "Shirt" for p in reply["predictions"])
    counted = server.post("/feedback", json=reply | {"labels": ["Shirt"] * len(IMAGES)}).json()
    assert counted["missed"] == {"Shirt": {"images": 10, "errors": missed}} and 0 < missed < 9
    series = {"promise": "max_miss", "class": "Shirt"}
    totals = [
        server.metric(f"ap2_promise_{name}_total", **series)
        for name in ("checks", "misses", "allowed_misses")
    ]
    assert totals == [10, missed, 2]
    reply["options"]["max_miss"] = {"Hat": 0.1}
    refused = server.post("/feedback", json=reply | {"labels": CLASSES})
    assert_error(refused, 400, "invalid_feedback", "Hat")


def test_requests_that_share_a_queue_keep_their_own_options(server):
    def answer(options):
        return [(p["decision"], p["prediction_set"]) for p in predict(server, **options)["predictions"]]

    kinds = [{"max_error": 0.01}, {"max_error": 0.2}, {"max_error": 0.2, "coverage_per_class": True}]
    alone = [answer(options) for options in kinds]
    assert alone[0] != alone[1] != alone[2]
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(answer, kinds * 12)) == alone * 12


def test_a_reply_can_be_sent_back_whole(server):
    reply = predict(server, max_error=0.2)
    wrong = [p for p, name in zip(reply["predictions"], CLASSES, strict=True) if p["label"] != name]
    counted = server.post("/feedback", json=reply | {"labels": CLASSES, "version": "7"}).json()
    assert counted["labels"] == {"images": 10, "errors": len(wrong)} and wrong


@pytest.mark.parametrize("per_class", [False, True])
def test_feedback_is_counted_against_each_promise(server, per_class):
    predictions = [GOOD, GOOD, GOOD | {"decision": "review", "prediction_set": ["Coat", "Bag"]}, GOOD]
    body = {"options": OPTIONS | {"coverage_per_class": per_class}, "predictions": predictions}
    before = counters(server)
    counted = server.post("/feedback", json=body | {"labels": ["Coat", "Bag", "Bag", None]}).json()
    assert counted == {
        "model": "shop",
        "labels": {"images": 3, "errors": 2},
        "accepted": {"images": 2, "errors": 1},
        "sets": {"images": 3, "errors": 1},
    }
    promises = {("max_error", ""): (2, 1, 0.04)}
    if per_class:
        promises |= {("coverage_per_class", "Coat"): (1, 0, 0.1), ("coverage_per_class", "Bag"): (2, 1, 0.2)}
    else:
        promises |= {("coverage", ""): (3, 1, 0.3)}
    wanted = dict.fromkeys(before, 0) | {
        'ap2_feedback_images_total{class="Coat",model="shop"}': 1,
        'ap2_feedback_images_total{class="Bag",model="shop"}': 2,
        'ap2_feedback_errors_total{class="Bag",model="shop"}': 2,
    }
    for (promise, name), counts in promises.items():
        for kind, count in zip(("checks", "misses", "allowed_misses"), counts, strict=True):
            wanted[f'ap2_promise_{kind}_total{{class="{name}",model="shop",promise="{promise}"}}'] = count
    assert {series: value - before[series] for series, value in counters(server).items()} == pytest.approx(
        wanted
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"labels": ["Coat", "Hat"]}, "no class 'Hat'"),
        ({"labels": ["Coat", 4]}, "by name"),
        ({"labels": ["Coat", True]}, "labels.1"),
        ({"labels": ["Coat"]}, "2 predictions and 1 label."),
        ({"labels": None}, "labels"),
        ({"predictions": [], "labels": []}, "predictions"),
        ({"predictions": [GOOD, {}]}, "predictions.1.label"),
        ({"predictions": [GOOD, GOOD | {"decision": "maybe"}]}, "predictions.1.decision"),
        ({"predictions": [GOOD, GOOD | {"prediction_set": ["Hat"]}]}, "no class 'Hat'"),
        ({"options": {"coverage": 0.9}}, "max_error"),
        ({"options": {"max_error": 0.02}}, "coverage"),
        ({"options": OPTIONS | {"max_error": 2}}, "options.max_error"),
    ],
)
def test_bad_feedback_is_refused_and_counts_nothing(server, changes, words):
    body, before = (
        {"options": OPTIONS, "predictions": [GOOD, GOOD], "labels": ["Coat", "Bag"]},
        counters(server),
    )
    assert_error(server.post("/feedback", json=body | changes), 400, "invalid_feedback", words)
    assert counters(server) == before


def test_feedback_needs_json_and_a_model(server):
    assert_error(server.post("/feedback", content=SAMPLES[0]), 400, "invalid_json")
    body = {"model": "none", "predictions": [{"label": "Coat"}], "labels": ["Coat"]}
    assert_error(server.post("/feedback", json=body), 404, "unknown_model")


def test_a_thousand_classes_add_few_series():
    classes = [f"class {number}" for number in range(1000)]
    manifest = open_bundle(RELEASED).manifest.model_copy(update={"classes": classes})
    model, metrics = SimpleNamespace(name="large", task=Classification(manifest)), Metrics()
    predictions = [{"label": name, "prediction_set": [name]} for name in classes]
    options = {"coverage": 0.95, "coverage_per_class": True}
    feedback = Feedback(options=options, predictions=predictions, labels=classes[::-1])
    metrics.feedback.start(model)
    metrics.feedback.count(model, judge(feedback, model), feedback.options)
    families = [f for f in metrics.reading().metrics if f.name.startswith(("ap2_feedback", "ap2_promise"))]
    values = [sample.value for family in families for sample in family.samples]
    assert len(values) == 18 and values.count(1000) == 4
