"""The dashboard and the alerts, against a real Prometheus that scrapes a real server."""

import json
import math
import re
import time

import httpx
import numpy as np
import pytest
import yaml
from PIL import Image

from ap2serve.review.store import Store
from tests.deploy.tools import CHART, ROOT, attempt, daemon, free_ports, rendered, run
from tests.serve.helpers import NO_SAMPLE_LIMIT, SAMPLES, b64, copy_bundle, encoded, eventually, serving
from tests.serve.review.stores import NO_LIMITS, entry

ALERTS = CHART / "monitoring/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
CASES = ROOT / "tests/deploy/alert_cases.yaml"
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
# What Grafana fills in when every menu says All.
VARIABLES = {"$__rate_interval": "10m", "$job": "ap2serve", "$namespace": ".*", "$model": ".*"}


def filled(query):
    return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], query)


def send_everything(server):
    """Familiar and unfamiliar images by every method and route, feedback, a missed deadline and a shed request."""
    noise = np.random.default_rng(0).integers(0, 256, (200, 28, 28), np.uint8)
    server.post(
        "/predict?max_error=0.05", json={"images": [b64(encoded(Image.fromarray(one))) for one in noise]}
    ).raise_for_status()
    server.predict(method="ap1")
    server.predict(method="mc-10")
    predictions = [server.predict(SAMPLES[1], max_error=0.05)] * 20
    labels = ["Trouser", "Bag"] * 10
    options = {"max_error": 0.05, "max_miss": {"Bag": 0.05}, "coverage": 0.95}
    server.post(
        "/feedback", json={"options": options, "predictions": predictions, "labels": labels}
    ).raise_for_status()
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(SAMPLES[0])]}
    for model in ("shop", "shop/versions/1"):
        server.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]}).raise_for_status()
    late = server.post("/predict?method=mc-900000000", content=SAMPLES[0], headers={"X-Timeout-S": "0.6"})
    assert late.status_code == 504
    with server.endless_request():
        eventually(lambda: server.metric("ap2_queue_depth") == 1)
        assert server.post("/predict", content=SAMPLES[0]).status_code == 503
    eventually(lambda: server.metric("ap2_queue_depth") == 0)


def break_promises(location):
    """Ten audits that were wrong, and one that has waited for two days."""
    promises = {"max_error": 0.02, "max_miss": {"dog": 0.02}}
    wrong = [entry(number, promises, model="shop") for number in range(10)]
    with Store(location) as store:
        store.add([*wrong, entry("old", model="shop", created=time.time() - 2 * 86_400)], *NO_LIMITS)
        for one in wrong:
            store.label(one.id, "dog")


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Asks a Prometheus with Compose's settings, which has watched a server with every fault but slowness."""
    folder = tmp_path_factory.mktemp("prometheus")
    copy_bundle(folder / "models/shop/1")
    (copy_bundle(folder / "models/shop/2") / "ap2.onnx").write_text("damaged")
    (folder / "key").write_text("secret")
    flags = ["--models", folder / "models", "--max-queue", 1, *NO_SAMPLE_LIMIT]
    flags += ["--store", folder / "review.db", "--store-max-mb", 0.1]
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"

    def ask(route, **parameters):
        return (
            httpx.get(f"{url}/api/v1/{route}", params=parameters, trust_env=False)
            .raise_for_status()
            .json()["data"]
        )

    def wait_for_scrape():
        now = time.time()
        eventually(lambda: ask("query", query=f"timestamp(ap2_images_total) > {now}")["result"])

    with serving(*flags, key="secret", AP2_KERNELS="onnx-functions") as server:
        config = yaml.safe_load((ROOT / "docker/prometheus.yaml").read_text())
        config |= {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ALERTS)],
        }
        (job,) = config["scrape_configs"]
        job["authorization"]["credentials_file"] = str(folder / "key")
        job["static_configs"] = [
            {"targets": [f"127.0.0.1:{server.port}"], "labels": {"expected_device": "cuda"}}
        ]
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        arguments = [f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"]
        with daemon(
            folder, "prometheus", *arguments, f"--web.listen-address=127.0.0.1:{port}", ready=f"{url}/-/ready"
        ):
            for _ in range(3):  # a rate needs its series to be there before it rises
                wait_for_scrape()
                send_everything(server)
            break_promises(str(folder / "review.db"))
            wait_for_scrape()
            yield ask


def values(prometheus, query):
    return [float(series["value"][1]) for series in prometheus("query", query=query)["result"]]


@pytest.mark.parametrize("panel", QUERIES)
def test_dashboard_query_returns_data(prometheus, panel):
    found = values(prometheus, filled(QUERIES[panel]))
    assert found and all(map(math.isfinite, found))
    assert any(found) or panel.startswith("Queue in use")


def test_dashboard_menus_fill(prometheus):
    menus = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        menus[label] = prometheus(f"label/{label}/values", **{"match[]": filled(selector)})
    assert menus == {
        "namespace": [],
        "job": ["ap2serve"],
        "model": ["shop"],
    }  # only Kubernetes has namespaces


def test_real_faults_raise_their_alerts(prometheus):
    def raised():
        return {alert["labels"]["alertname"] for alert in prometheus("alerts")["alerts"]}

    wanted = {rule["alert"] for rule in RULES} - {"Ap2Down", "Ap2Slow", "Ap2NoGpuKernels", "Ap2StoreDown"}
    eventually(lambda: wanted <= raised(), timeout_s=10)
    assert "Ap2Down" not in raised()
    (slow,) = (rule["expr"] for rule in RULES if rule["alert"] == "Ap2Slow")
    assert values(prometheus, slow.rpartition(">")[0] + "> 0")


def test_alerts_count_every_inference_route_and_no_other(prometheus):
    (routes,) = set(re.findall(r'route=~"[^"]+"', ALERTS.read_text() + "".join(QUERIES.values())))
    assert values(prometheus, f'sum(ap2_requests_total{{{routes}, status="200"}})') == [3 * 6]


def test_promtool_passes_the_rules():
    run("promtool", "check", "rules", ALERTS)
    run("promtool", "test", "rules", CASES)
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    for firing in (True, False):
        tested = {case["alertname"] for case in cases if bool(case.get("exp_alerts")) == firing}
        assert tested == {rule["alert"] for rule in RULES}


def test_promtool_passes_the_metrics(tmp_path):
    with serving("--store", tmp_path / "review.db") as server:
        server.predict()
        done = attempt("promtool", "check", "metrics", input=server.get("/metrics").text)
    assert done.returncode == 0, done.stdout + done.stderr


def test_chart_narrows_the_rules_to_its_release(tmp_path):
    objects = rendered({"monitoring": {"enabled": True, "thresholds": {"Ap2Slow": 0.125}}})
    spec = objects["PrometheusRule"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(spec))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    own = f'{{job="{objects["Service"]["metadata"]["name"]}", namespace="models"'
    for found, original in zip(spec["groups"][0]["rules"], RULES, strict=True):
        assert found["expr"].count(own) == found["expr"].count("{") > 0
        assert found["expr"].endswith("> 0.125" if found["alert"] == "Ap2Slow" else original["expr"][-5:])
        assert found["annotations"] == original["annotations"]
