"""The gauges of accuracy without labels, on a real server."""

import json

import numpy as np
import pytest

from tests.serve.helpers import BUNDLE, SAMPLES, b64, copy_bundle, eventually, serving

ACCURACIES = np.linspace(0.8, 0.98, 10)
FIT = {
    "confidences": {"ap1": [1] * 10, "ap2": [1] * 10},
    "accuracies": ACCURACIES.tolist(),
    "counts": [100] * 10,
    "shortfall_slope": 0.5,
    "collapse_slope": 0,
}


def bundle(folder, fit):
    calibration = json.loads((BUNDLE / "manifest.json").read_text())["calibration"]
    return copy_bundle(folder, calibration=calibration | {"accuracy_estimate": fit})


def send(server, pictures, **options):
    """On a connection of its own, which any worker may take."""
    body, headers = {"images": list(map(b64, pictures))}, {"Connection": "close"}
    reply = server.post("/predict", json=body, params=options, headers=headers).raise_for_status()
    return reply.json()["predictions"]


def is_shown(server):
    return "ap2_estimated_accuracy{" in server.get("/metrics").text


def await_gauges(server, *expected):
    """A busy worker may answer one scrape too late."""
    names = "ap2_estimated_accuracy", "ap2_baseline_accuracy"
    eventually(
        lambda: tuple(server.metric(name, model="shop") for name in names) == pytest.approx(expected), 20
    )


def test_the_gauges_cover_the_last_thousand_images_of_all_workers(tmp_path):
    bundle(tmp_path / "shop/1", FIT)
    with serving("--models", tmp_path, "--workers", 2) as server:
        for options in ({"calibration": "none"}, {"method": "mc-2"}, {"input_variance": 0.01}):
            send(server, SAMPLES, **options)
        answers = [p for _ in range(19) for p in send(server, SAMPLES)]
        assert not is_shown(server)
        for pictures, method in ((SAMPLES, "ap1"), *[(SAMPLES[:2] * 45, "ap2")] * 10):
            answers += send(server, pictures, method=method)
            if len(answers) not in (200, 1100):
                continue
            baseline = np.mean([ACCURACIES[p["class_index"]] for p in answers[-1000:]])
            estimate = baseline - 0.5 * np.mean([1 - p["confidence"] for p in answers[-1000:]])
            await_gauges(server, estimate, baseline)


def test_the_gauges_follow_the_highest_version_alone_and_the_log_says_if_it_has_no_fit(tmp_path):
    bundle(tmp_path / "models/shop/1", FIT)
    with serving("--models", tmp_path / "models", "--reload-s", 0.1) as server:
        send(server, SAMPLES * 20)
        assert is_shown(server)
        bundle(tmp_path / "next", FIT).rename(tmp_path / "models/shop/2")
        eventually(lambda: not is_shown(server))
        send(server, SAMPLES * 20, version=1)
        assert not is_shown(server)
        send(server, SAMPLES * 20)
        assert is_shown(server)
        bundle(tmp_path / "next", None).rename(tmp_path / "models/shop/3")
        eventually(lambda: not is_shown(server))
        [notice] = server.events("no accuracy estimate")
        assert notice["version"] == 3 and "ap2 calibrate" in notice["advice"]
