import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from ap2serve.backend.devices import choose_device
from ap2serve.errors import Ap2Error, BundleError
from ap2serve.inference import model as models
from ap2serve.serving.metrics import Metrics
from ap2serve.serving.registry import Registry
from ap2serve.serving.settings import Settings
from tests.serve.decisive import decisive_bundle
from tests.serve.helpers import BUNDLE, copy_bundle


@pytest.fixture
def open_registry(tmp_path, monkeypatch):
    # Bundles are read and verified, but no sessions are built: test_operation.py reloads real ones.
    def runtime(bundle, device, lazy):
        return SimpleNamespace(
            task=SimpleNamespace(gives=()), manifest=bundle.manifest, device=device, kernels="none"
        )

    monkeypatch.setattr(models, "Runtime", runtime)

    def opened(*places, default=None, threads=None, **more):
        settings = Settings(models=places or (tmp_path,), default_model=default, threads=threads, **more)
        return Registry(settings, choose_device("cpu", threads or 4), Metrics())

    return opened


def served(registry):
    return {name: list(versions) for name, versions in registry.models.items()}


def test_names_versions_and_defaults(tmp_path, open_registry):
    for path in ("birds/2", "birds/10", "plants/1"):
        copy_bundle(tmp_path / path)
    registry = open_registry()
    assert served(registry) == {"birds": [2, 10], "plants": [1]}
    assert (registry.find("BIRDS").version, registry.find("birds", 2).version) == (10, 2)
    with pytest.raises(Ap2Error, match="Several models are served: birds, plants"):
        registry.find(None)
    assert open_registry(default="plants").find(None).name == "plants"
    with pytest.raises(Ap2Error, match="no model 'fish'"):
        open_registry(default="fish")
    assert served(open_registry(tmp_path / "birds")) == {"fashion-mnist": [2, 10]}
    assert served(open_registry(tmp_path / "birds/2")) == {"fashion-mnist": [2]}


def test_every_place_is_served_and_watched(tmp_path, open_registry):
    for path in ("a/birds/1", "b/plants/1", "b/plants/2"):
        copy_bundle(tmp_path / path)
    registry = open_registry(tmp_path / "a", tmp_path / "b", Path("mnist"), tmp_path / "a", keep_versions=1)
    assert served(registry) == {"birds": [1], "mnist": [2], "plants": [2]}
    copy_bundle(tmp_path / "a/birds/2")
    registry.refresh()
    assert served(registry)["birds"] == [2]
    copy_bundle(tmp_path / "c/fish/1", format_version=99)
    with pytest.raises(BundleError, match="version 99"):
        open_registry(tmp_path / "a", tmp_path / "c")


def test_a_name_never_passes_to_a_model_from_another_place(tmp_path, open_registry):
    for path in ("a/birds/1", "b/plants/1"):
        copy_bundle(tmp_path / path)
    registry = open_registry(tmp_path / "a", tmp_path / "b")
    copy_bundle(tmp_path / "a/plants/2")
    registry.refresh()
    assert served(registry) == {"birds": [1], "plants": [1]}
    assert "both named plants" in registry.refused[(tmp_path / "a/plants/2").as_posix()]
    with pytest.raises(Ap2Error, match="both named plants"):
        open_registry(tmp_path / "a", tmp_path / "b")


def test_an_open_server_takes_only_built_in_models_at_start_and_later(tmp_path, open_registry):
    (tmp_path / "fashion-mnist").symlink_to(BUNDLE.parent)  # as in the image
    registry = open_registry(built_in_only=True)
    copy_bundle(tmp_path / "mnist/1")
    registry.refresh()
    assert list(registry.models) == ["fashion-mnist"]
    assert "--no-auth" in registry.refused["mnist/1"]
    with pytest.raises(Ap2Error, match="--no-auth"):
        open_registry(built_in_only=True)


@pytest.mark.parametrize(
    ("promise", "fit"),
    [({"max_error": 0.01}, "decisions"), ({"max_miss": {"Coat": 0.2}}, "conformal_classes")],
)
def test_the_server_s_promise_is_not_lost_at_start_or_to_a_new_version(tmp_path, promise, fit):
    def opened():
        settings = Settings(models=(tmp_path,), keep_versions=1, **promise)
        return Registry(settings, choose_device("cpu", 1), Metrics())

    decisive_bundle(tmp_path / "shop/1")
    registry = opened()
    decisive_bundle(tmp_path / "shop/2", **{fit: {}})
    registry.refresh()
    assert served(registry) == {"shop": [1]}
    assert "end the decisions" in registry.refused["shop/2"]
    with pytest.raises(Ap2Error, match="No model can give decisions"):
        opened()


def test_a_small_model_leaves_a_core_free_unless_threads_are_given(tmp_path, open_registry):
    copy_bundle(tmp_path / "small/1")
    copy_bundle(tmp_path / "large/1", largest_activation=800_000)
    for threads, used in [(None, [3, 4]), (4, [4, 4])]:
        registry = open_registry(threads=threads)
        assert [registry.find(name).runtime.device.threads for name in ("small", "large")] == used


def test_a_lone_model_stays_the_default(tmp_path, open_registry):
    copy_bundle(tmp_path / "plants/1")
    registry = open_registry()
    first = registry.find(None)
    copy_bundle(tmp_path / "birds/1")
    registry.refresh()
    assert served(registry) == {"birds": [1], "plants": [1]}
    assert registry.find(None) is first


def test_bad_versions_are_refused_by_name_until_they_are_mended(tmp_path, open_registry):
    copy_bundle(tmp_path / "birds/1")
    registry = open_registry()
    weights = copy_bundle(tmp_path / "birds/2") / "weights.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:1000])
    copy_bundle(tmp_path / "birds/3", format_version=99)
    (tmp_path / "birds/4").mkdir()
    registry.refresh()
    assert served(registry) == {"birds": [1]}
    for bundle, cause in {
        "birds/2": "half copied",
        "birds/3": "version 99",
        "birds/4": "manifest.json",
    }.items():
        assert cause in registry.refused[bundle]
    weights.write_bytes(whole)
    registry.refresh()
    assert (served(registry), list(registry.refused)) == ({"birds": [1, 2]}, ["birds/3", "birds/4"])


def test_a_version_damaged_in_place_keeps_serving(tmp_path, open_registry):
    bundle = copy_bundle(tmp_path / "birds/1")
    registry = open_registry()
    before = registry.find(None)
    (bundle / "manifest.json").write_text("{")
    registry.refresh()
    assert (registry.find(None), list(registry.refused)) == (before, ["birds/1"])


def test_deleting_rolls_back_but_never_to_nothing(tmp_path, open_registry):
    for path in ("birds/1", "birds/2"):
        copy_bundle(tmp_path / path)
    registry = open_registry()
    for deleted, after_each_scan in [("birds/2", [2, 1]), ("birds", [1, 1, 1])]:
        shutil.rmtree(tmp_path / deleted)
        for version in after_each_scan:
            registry.refresh()
            assert registry.find(None).version == version


def test_nothing_to_serve_is_an_error(tmp_path, open_registry):
    with pytest.raises(BundleError, match="holds no bundle"):
        open_registry()
    copy_bundle(tmp_path / "birds/1", format_version=99)
    with pytest.raises(BundleError, match="version 99"):
        open_registry()


def test_the_default_follows_a_lone_model_unless_one_was_chosen(tmp_path, open_registry):
    copy_bundle(tmp_path / "plants/1")
    implicit, chosen = open_registry(), open_registry(default="plants")
    (tmp_path / "plants").rename(tmp_path / "birds")
    for registry in (implicit, chosen) * 2:
        registry.refresh()
    assert implicit.find(None).name == "birds"
    with pytest.raises(Ap2Error, match="no model 'plants'"):
        chosen.find(None)


def test_only_the_newest_versions_that_load_are_kept(tmp_path, open_registry):
    for path in ("birds/1", "birds/2", "birds/3", "plants/1"):
        copy_bundle(tmp_path / path)
    registry = open_registry(keep_versions=2)
    assert served(registry) == {"birds": [2, 3], "plants": [1]}
    copy_bundle(tmp_path / "birds/10")
    copy_bundle(tmp_path / "birds/11", format_version=99)
    registry.refresh()
    assert served(registry)["birds"] == [3, 10]
    shutil.rmtree(tmp_path / "birds/10")
    for _ in range(2):
        registry.refresh()
    assert served(registry)["birds"] == [2, 3]


def test_a_copied_model_takes_its_folders_name_with_its_next_version(tmp_path, open_registry):
    copy_bundle(tmp_path / "birds/1")
    running = open_registry(tmp_path / "birds")
    copy_bundle(tmp_path / "birds/2", name="birds")
    running.refresh()
    for registry in (running, open_registry(tmp_path / "birds"), open_registry()):
        assert (served(registry), registry.find(None).version) == ({"birds": [1, 2]}, 2)
