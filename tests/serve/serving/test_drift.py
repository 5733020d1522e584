"""The gauges of accuracy without labels, on a real server."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.serve.helpers import BUNDLE, SAMPLES, b64, copy_bundle, encoded, eventually, serving

ACCURACIES = np.linspace(0.8, 0.98, 10)
FIT = {
    "confidences": {"ap1": [1] * 10, "ap2": [1] * 10},
    "accuracies": ACCURACIES.tolist(),
    "counts": [100] * 10,
    "shortfall_slope": 0.5,
    "collapse_slope": 0,
}


def bundle(folder, fit, **more):
    calibration = json.loads((BUNDLE / "manifest.json").read_text())["calibration"]
    return copy_bundle(folder, calibration=calibration | {"accuracy_estimate": fit, **more})


def distinct(count, seed):
    random, originals = np.random.default_rng(seed), [np.array(Image.open(io.BytesIO(s))) for s in SAMPLES]
    shaded = (originals[k % 10] * random.uniform(0.7, 1, originals[0].shape) for k in range(count))
    return [encoded(Image.fromarray(pixels.astype(np.uint8))) for pixels in shaded]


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


def by_hand(answers, accuracies=ACCURACIES):
    baseline = np.mean([accuracies[p["class_index"]] for p in answers])
    return np.array([baseline - 0.5 * np.mean([1 - p["confidence"] for p in answers]), baseline])


def test_the_gauges_cover_the_last_thousand_distinct_images_of_all_workers(tmp_path):
    bundle(tmp_path / "shop/1", FIT)
    with serving("--models", tmp_path, "--workers", 2) as server:
        for seed, options in enumerate(
            ({"calibration": "none"}, {"method": "mc-2"}, {"input_variance": 0.01})
        ):
            send(server, distinct(10, seed), **options)
        first = distinct(190, 3)
        answers = send(server, first)
        send(server, first)
        assert not is_shown(server)
        answers += send(server, distinct(10, 4), method="ap1")
        await_gauges(server, *by_hand(answers))
        for seed in range(5, 15):
            answers += send(server, distinct(90, seed))
        for _ in range(4):
            probe = send(server, [SAMPLES[4]] * 100)[0]
        await_gauges(server, *by_hand([*answers[-999:], probe]))


def test_each_version_counts_by_its_own_fit_and_the_log_says_why_one_has_none(tmp_path):
    bundle(tmp_path / "models/shop/1", FIT)
    bundle(tmp_path / "models/shop/2", FIT | {"accuracies": [0.6] * 10})
    with serving("--models", tmp_path / "models", "--reload-s", 0.1) as server:
        older = by_hand(send(server, distinct(200, 0), version=1))
        await_gauges(server, *older)
        newer = by_hand(send(server, distinct(100, 1)), [0.6] * 10)
        await_gauges(server, *(2 * older + newer) / 3)
        bundle(tmp_path / "next", None, unnoticed_damage=["blur"]).rename(tmp_path / "models/shop/3")
        eventually(lambda: not is_shown(server))
        send(server, distinct(200, 2))
        assert not is_shown(server)
        [notice] = server.events("no accuracy estimate")
        assert notice["version"] == 3 and "blur" in notice["advice"]
