"""What Compose makes of the file. It needs no engine for that, and no container is started."""

import json
import os
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import ROOT, run


def services(*flags, **variables):
    arguments = ["--file", ROOT / "docker/compose.yaml", *flags, "config", "--format=json"]
    config = run("docker-compose", *arguments, env={"PATH": os.environ["PATH"], **variables})
    return json.loads(config)["services"]


def mounted(service, target):
    (source,) = (volume["source"] for volume in service["volumes"] if volume["target"].startswith(target))
    return Path(source)


@pytest.mark.parametrize(
    ("flags", "name", "target"), [([], "server", "cpu"), (["--profile=gpu"], "server-gpu", "gpu")]
)
def test_profile_has_one_server_which_prometheus_finds(flags, name, target):
    found = services(*flags)
    assert set(found) == {name, "prometheus", "grafana"}
    server = found[name]
    assert server["build"]["target"] == target
    assert ("deploy" in server) == (target == "gpu")
    (job,) = yaml.safe_load(mounted(found["prometheus"], "/etc/prometheus/prom").read_text())[
        "scrape_configs"
    ]
    hosts = [name, *(server["networks"]["default"] or {}).get("aliases", [])]
    assert job["static_configs"][0]["targets"][0] in [
        f"{host}:{server['ports'][0]['target']}" for host in hosts
    ]
    for service in found.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert all(Path(each["source"]).exists() for each in service["volumes"] if each["type"] == "bind")


def test_settings_reach_the_containers(tmp_path):
    found = services(AP2_BUNDLES=str(tmp_path), AP2_API_KEY="first,second", AP2_PUBLISH="0.0.0.0:80")
    assert mounted(found["server"], "/models") == tmp_path
    assert found["server"]["environment"]["AP2_MODELS"] == "/models"
    assert found["server"]["ports"][0]["published"] == "80"
    assert {found[name]["environment"]["AP2_API_KEY"] for name in ("server", "prometheus")} == {
        "first,second"
    }


def test_a_store_is_kept_in_a_volume_and_only_when_asked_for():
    server = services(AP2_STORE="/store/review.db")["server"]
    assert (server["environment"]["AP2_STORE"], mounted(server, "/store").name) == (
        "/store/review.db",
        "store",
    )
    assert services()["server"]["environment"]["AP2_STORE"] is None


def test_with_no_settings_the_built_in_model_is_served_and_no_empty_key_is_passed_on():
    variables = services()["server"]["environment"]
    assert (variables["AP2_MODELS"], variables["AP2_API_KEY"], variables["AP2_NO_AUTH"]) == ("", None, None)


@pytest.mark.parametrize(("keys", "first"), [("", ""), ("first,second", "first")])
def test_prometheus_is_handed_the_first_key(tmp_path, keys, first):
    shell, flag, script = services()["prometheus"]["entrypoint"]
    script = (
        script.replace("$$", "$").replace("/tmp/", f"{tmp_path}/").replace("exec prometheus", "exec true")
    )
    run(shell, flag, script, env={"PATH": os.environ["PATH"], "AP2_API_KEY": keys})
    assert (tmp_path / "scrape-key").read_text() == first


def test_grafana_is_pointed_at_the_dashboard_and_at_prometheus():
    found = services()
    grafana = found["grafana"]
    (provider,) = yaml.safe_load(mounted(grafana, "/etc/grafana/provisioning/dashboards/").read_text())[
        "providers"
    ]
    (source,) = yaml.safe_load(mounted(grafana, "/etc/grafana/provisioning/datasources/").read_text())[
        "datasources"
    ]
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert mounted(grafana, provider["options"]["path"]) == mounted(grafana, home)
    assert json.loads(mounted(grafana, home).read_text())["panels"]
    assert source["url"] == f"http://prometheus:{found['prometheus']['ports'][0]['target']}"
