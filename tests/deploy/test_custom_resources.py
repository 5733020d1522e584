"""The kinds that Kubernetes itself does not know, against models generated from their schemas."""

import ast
import re
from importlib.metadata import distribution

import pytest
import yaml
from cloudcoil.models.prometheus_operator import v1 as prometheus_operator

from tests.deploy.cluster import pod
from tests.deploy.tools import EVERYTHING, ROOT, rendered
from tests.serve.helpers import SAMPLES, b64, copy_bundle, serving

RUNTIME, SERVICE = yaml.safe_load_all((ROOT / "deploy/kserve.yaml").read_text())
_SCALARS = {"str": str, "int": int, "bool": bool}


@pytest.mark.parametrize("kind", ["ServiceMonitor", "PrometheusRule"])
def test_prometheus_operator_knows_every_field(kind):
    manifest = rendered(EVERYTHING)[kind]
    parsed = getattr(prometheus_operator, kind).model_validate(manifest)
    assert parsed.model_dump(mode="json", by_alias=True, exclude_unset=True) == manifest


def kserve_fields(model):
    """Each field's type, read from the source of KServe's SDK, whose dependencies conflict with ours."""
    file = re.sub(r"(?<!^)(?=[A-Z])", "_", model).lower()
    tree = ast.parse(distribution("kserve").locate_file(f"kserve/models/{file}.py").read_text())
    (body,) = (node.body for node in tree.body if isinstance(node, ast.ClassDef))
    types, names = (ast.literal_eval(node.value) for node in body if isinstance(node, ast.Assign))
    return {names[field]: kind for field, kind in types.items()}


def check_kserve(value, kind):
    if kind.startswith("list["):
        assert isinstance(value, list)
        for item in value:
            check_kserve(item, kind[5:-1])
    elif kind in _SCALARS:
        assert type(value) is _SCALARS[kind], value
    elif kind.startswith(("V1alpha1", "V1beta1")):  # the API server checks Kubernetes's own types
        fields = kserve_fields(kind)
        for name, item in value.items():
            assert name in fields, f"{kind} has no field {name}"
            check_kserve(item, fields[name])


def test_kserve_knows_every_field():
    check_kserve(RUNTIME, "V1alpha1ServingRuntime")
    check_kserve(SERVICE, "V1beta1InferenceService")
    with pytest.raises(AssertionError, match="storageURI"):
        check_kserve({"spec": {"predictor": {"model": {"storageURI": ""}}}}, "V1beta1InferenceService")
    model = SERVICE["spec"]["predictor"]["model"]
    assert model["runtime"] == RUNTIME["metadata"]["name"]
    assert model["modelFormat"]["name"] == RUNTIME["spec"]["supportedModelFormats"][0]["name"]
    assert model["protocolVersion"] in RUNTIME["spec"]["protocolVersions"]


def test_kserve_container_is_a_restricted_pod(cluster):
    cluster.restricted_namespace("kserve")
    spec = {part: RUNTIME["spec"][part] for part in ("containers", "volumes")}
    assert not cluster.objection("kserve", pod(spec))


def test_kserve_container_answers_under_the_services_name(tmp_path, expected):
    (container,) = RUNTIME["spec"]["containers"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert "AP2_API_KEY" in variables
    probe = container["readinessProbe"]["httpGet"]
    assert int(variables["AP2_PORT"]) == probe["port"] == container["ports"][0]["containerPort"]
    copy_bundle(tmp_path / "1")
    request = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(SAMPLES[0])]}]}
    with serving(*container["args"][1:], key="secret", AP2_MODELS=str(tmp_path)) as server:
        assert server.get(probe["path"]).status_code == 200
        reply = server.post(f"/v2/models/{SERVICE['metadata']['name']}/infer", json=request).json()
    outputs = {output["name"]: output["data"] for output in reply["outputs"]}
    assert outputs["label"] == [expected[0]["label"]]
