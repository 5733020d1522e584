import json
import re
import tomllib

import pytest
import yaml

from tests.deploy.cluster import pod
from tests.deploy.tools import CHART, EVERYTHING, ROOT, rendered, run, template
from tests.serve.helpers import SAMPLES, copy_bundle, serving

GPU = f"--values={CHART}/values-gpu.yaml"
PLACED = {
    "image": {"repository": "registry.example/ap2serve", "tag": "7", "pullSecrets": [{"name": "pull"}]},
    "service": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}},
    "autoscaling": {"enabled": True, "queueDepth": 0.5},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "env": [{"name": "AP2_DEVICE", "value": "auto"}],
    "nodeSelector": {"pool": "models"},
    "podAnnotations": {"a": "b"},
    "podLabels": {"team": "vision"},
    "podSecurityContext": {"runAsUser": None, "runAsGroup": None, "fsGroup": 2000},
}
VARIANTS = {"plain": ({}, []), "cpu": (EVERYTHING, []), "gpu": (EVERYTHING, [GPU]), "placed": (PLACED, [])}


def pod_spec(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def test_lints():
    run("helm", "lint", "--strict", CHART)
    run("helm", "lint", "--strict", CHART, GPU)


@pytest.mark.parametrize("variant", VARIANTS)
def test_api_server_accepts_it_and_its_pod_as_restricted(cluster, variant):
    values, flags = VARIANTS[variant]
    cluster.restricted_namespace(variant)
    objects = rendered(values, *flags, f"--namespace={variant}")
    assert not cluster.objection(variant, *objects.values(), pod(pod_spec(objects)))


def test_api_server_would_notice_a_mistake(cluster):
    cluster.restricted_namespace("mistakes")
    misspelt, privileged = pod_spec(rendered({})), pod_spec(rendered({}))
    misspelt["containers"][0]["startupProbe"]["period"] = 2
    del privileged["containers"][0]["securityContext"]["capabilities"]
    assert "unknown field" in cluster.objection("mistakes", pod(misspelt))
    assert "violates PodSecurity" in cluster.objection("mistakes", pod(privileged))


def test_installs_upgrades_and_rolls_back(cluster):
    def helm(*arguments, **settings):
        cluster.run("helm", *arguments, "--namespace=shop", **settings)
        deployment = cluster.get("shop", "deployment", "shop-ap2serve")
        return deployment["spec"]["template"]["spec"]["containers"][0]

    cluster.restricted_namespace("shop")
    first = helm("install", "shop", CHART, "--values=-", input=yaml.safe_dump(EVERYTHING))
    second = helm("upgrade", "shop", CHART, "--reuse-values", GPU)
    assert second["image"] == f"{first['image']}-gpu"
    assert second["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert {"name": "AP2_DEVICE", "value": "cuda"} in second["env"]
    assert helm("rollback", "shop") == first


def test_objects_find_each_other():
    objects = rendered(EVERYTHING | {"podLabels": {"app.kubernetes.io/name": "other"}})
    deployment, service, monitor = (
        objects["Deployment"],
        objects["Service"],
        objects["ServiceMonitor"]["spec"],
    )
    pod_labels = deployment["spec"]["template"]["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod_labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"].items() <= pod_labels
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    (port,) = service["spec"]["ports"]
    assert monitor["endpoints"][0]["port"] == port["name"]
    assert port["targetPort"] == pod_spec(objects)["containers"][0]["ports"][0]["name"]
    target = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == deployment["metadata"]["name"] and "replicas" not in deployment["spec"]
    dashboard = json.loads((CHART / "monitoring/dashboard.json").read_text())
    assert json.loads(objects["ConfigMap"]["data"]["ap2serve.json"]) == dashboard


def test_grace_period_covers_the_drain_and_the_deadline():
    spec = pod_spec(rendered({"flags": {"drain-s": 30, "timeout-s": 100.5}}))
    assert 130.5 + 2 < spec["terminationGracePeriodSeconds"] < 140


def test_own_models_can_be_served_with_no_key_on_request():
    (container,) = pod_spec(rendered({"models": {"volume": {"emptyDir": {}}}, "noAuth": True}))["containers"]
    assert "--no-auth" in container["args"]
    assert "--no-auth" not in pod_spec(rendered({}))["containers"][0]["args"]


def test_the_stores_url_comes_from_its_secret():
    (container,) = pod_spec(rendered({"storeSecret": "database", "apiKeySecret": "keys"}))["containers"]
    source = {"secretKeyRef": {"name": "database", "key": "url"}}
    assert {"name": "AP2_STORE", "valueFrom": source} in container["env"]


def test_server_runs_with_the_pods_flags_and_mounts(tmp_path):
    objects = rendered(EVERYTHING | {"flags": {"drain-s": 0, "max-samples": 1_000_000}})
    (container,) = pod_spec(objects)["containers"]
    secret = {"keys": "first\nsecond\n", "scrape-key": "third\n"}
    copy_bundle(tmp_path / "models/live/birds/3")
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/keys").write_text(secret["keys"])
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
    variables = {}
    for variable in container["env"]:
        value = variable.get("value") or secret[variable["valueFrom"]["secretKeyRef"]["key"]]
        variables[variable["name"]] = f"{tmp_path}{value}" if value.startswith(mounts) else value

    with serving(*container["args"][1:], **variables) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.get(container[probe]["httpGet"]["path"]).status_code == 200
        assert server.post("/predict", content=SAMPLES[0]).status_code == 401
        assert (
            server.post("/predict", content=SAMPLES[0], headers={"X-API-Key": "second"}).json()["model"]
            == "birds"
        )
        (endpoint,) = objects["ServiceMonitor"]["spec"]["endpoints"]
        key = secret[endpoint["authorization"]["credentials"]["key"]].strip()
        scraped = server.get(endpoint["path"], headers={"Authorization": f"Bearer {key}"}).text
    metric = objects["HorizontalPodAutoscaler"]["spec"]["metrics"][0]["pods"]["metric"]["name"]
    assert f"# TYPE {metric} gauge" in scraped


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"replica": 3}, "'replica'"),
        ({"device": "gpu"}, "cuda"),
        ({"flags": {"port": 80}}, "service.port"),
        ({"models": {"volume": {"emptyDir": {}}}}, "Set apiKeySecret, or noAuth"),
        ({"storeSecret": "database"}, "see and label"),
        ({"flags": {"store": "review.db"}}, "storeSecret"),
        ({"noAuth": True, "apiKeySecret": "keys"}, "one of them"),
        ({"models": {"subPath": "live"}}, "models.volume"),
        ({"autoscaling": {"enabled": True, "queueDepth": 0, "cpuPercent": 0}}, "above 0"),
        ({"monitoring": {"enabled": True, "thresholds": {"Ap2Down": 1}}}, "Ap2Down is not an alert with"),
    ],
)
def test_refuses_wrong_values(values, words):
    done = template(values)
    assert done.returncode and words in done.stderr


def test_every_file_names_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for name in ("docker/Dockerfile", "docker/compose.yaml", "deploy/kserve.yaml"):
        assert set(re.findall(r"ap2serve:(\d[\d.]*)", (ROOT / name).read_text())) == {version}
