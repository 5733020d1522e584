"""Related photos are one item, and promises count items."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ap2serve.bundle.preprocessing import Preprocessing
from ap2serve.errors import DataError
from ap2zoo.calibration.parts import calibration_parts, divide
from ap2zoo.data import fingerprints as search
from ap2zoo.data.data_set import DataSet
from ap2zoo.data.images import Images, Pixels
from ap2zoo.data.items import one_of_each, split_by_item, trained_rows, training_record, unseen, with_items
from ap2zoo.evaluation.class_order import check_class_order
from ap2zoo.publish.origins import without_paths
from ap2zoo.training.preparation import prepare
from ap2zoo.training.recipe import Recipe
from benchmarks import promises

GREY = Preprocessing(input_shape=(1, 48, 48), mean=(0,), std=(1,))


def scenes(count, seed=0):
    coarse = np.random.default_rng(seed).integers(30, 180, size=(count, 14, 14), dtype=np.uint8)
    return [Image.fromarray(one).resize((96, 96), Image.Resampling.BICUBIC) for one in coarse]


def pixels(pictures, **columns):
    return Pixels(np.stack([GREY.pixels(picture) for picture in pictures]), None, **columns)


def copies(pictures, count):
    random = np.random.default_rng(0)
    return [promises.altered(picture, random) for picture in pictures for _ in range(count)]


@pytest.mark.parametrize("most_exact_pairs", [0, 1e9])
def test_altered_copies_are_one_item_and_other_pictures_are_not(monkeypatch, most_exact_pairs):
    monkeypatch.setattr(search, "_MOST_EXACT_PAIRS", most_exact_pairs)
    items = with_items(pixels(copies(scenes(30), 5))).items.reshape(30, 5)
    assert (items == items[:, :1]).all()
    assert len(set(items[:, 0])) == 30


def test_parts_under_a_fixed_camera_stay_apart():
    noise = np.random.default_rng(0).normal(0, 8, (100, 1, 48, 48))
    assert (
        len(set(with_items(Pixels((pixels(scenes(1)).values + noise).clip(0).astype("B"), None)).items))
        == 100
    )


def test_a_slow_pan_does_not_chain_into_one_item():
    coarse = np.random.default_rng(0).integers(256, size=(14, 50), dtype=np.uint8)
    wide = Image.fromarray(coarse).resize((343, 96), Image.Resampling.BICUBIC)
    data = with_items(pixels([wide.crop((x, 0, x + 96, 96)) for x in range(0, 240, 3)] + scenes(40)))
    assert 4 <= len(set(data.items[:80])) <= 30


def test_declared_groups_add_to_the_copies():
    a, b, c, d = scenes(4)
    items = with_items(pixels([a, b, b, c, d], groups=np.array(["x", "x", None, None, "y"]))).items
    assert items.tolist() == [0, 0, 0, 3, 4]


@pytest.mark.parametrize("several", [False, True])
def test_every_item_is_as_likely_to_be_held_out_whatever_its_class_or_size(several):
    items = np.r_[np.zeros(10, int), 1:40]
    labels = np.where(items < 30, 0, items // 2 - 14)
    data = Pixels(
        np.zeros((49, 1, 1, 1), "B"), np.eye(6, dtype=bool)[labels] if several else labels, items=items
    )
    held_out, first = np.zeros(40), []
    for seed in range(400):
        rest, chosen = split_by_item(data, 0.2, seed)
        assert not set(rest.items) & set(chosen.items)
        held_out[np.unique(chosen.items)] += 1 / 400
        first.append(one_of_each(data, seed).items[0])
    assert held_out == pytest.approx(0.2, abs=0.07)
    assert first.count(0) < 25


def test_the_users_own_splits_lose_the_relatives_of_training_images():
    old, new = scenes(30), scenes(45, seed=1)
    arrays = [np.asarray(picture) for picture in old + copies(old[:10], 1) + new]
    groups = ["patient", *[None] * 83, "patient"]
    images = Images(arrays, ["a", "b"] * 42 + ["a"], groups)
    data = DataSet(images.take(range(30)), "ab", images.take(range(30, 85)), main_is_training=True)
    assert len(calibration_parts(data, GREY, "ab", 0).held_out) == 44
    assert len(prepare(data, Recipe(size=48, width=0.1)).validation) == 44
    with pytest.raises(DataError, match="All 10 images were trained on"):
        unseen(pixels(copies(old[:10], 1)), search.fingerprints(pixels(old).values))


def test_a_later_calibration_leaves_out_other_photos_of_a_trained_on_patient():
    names = np.array([f"P{k:03}" for k in range(20)] + [None], object)
    record = training_record(pixels(scenes(21), groups=names))
    later = Images([np.asarray(one) for one in scenes(70, seed=1)], ["a", "b"] * 35)
    with pytest.raises(DataError, match="these photos declare none"):
        calibration_parts(DataSet(later, "ab"), GREY, "ab", 0, record)
    later = replace(later, groups=[f"p{k}" for k in range(69)] + [None])
    kept = set(calibration_parts(DataSet(later, "ab"), GREY, "ab", 0, record).held_out.groups)
    assert len(kept) >= 48
    assert None in kept
    assert kept <= set(later.groups[20:])


def test_trying_every_name_does_not_single_out_the_trained_on_patients(monkeypatch):
    monkeypatch.setattr("ap2zoo.data.items.relatives", lambda *_: np.empty((0, 2), int))
    names = np.array([str(k) for k in range(10_000)], object)
    record = training_record(pixels(scenes(20), groups=names[:20]))
    found = trained_rows(Pixels(names, None, groups=names, items=np.arange(len(names))), record)
    assert found[:20].all()
    assert 0.003 < found[20:].mean() < 0.013


def test_copies_do_not_count_as_trials():
    assert sum(map(len, divide(pixels(scenes(50) * 4))[:2])) == 50


def broken_and_covered(world, items, share, rate):
    world = world._replace(photos=with_items(world.photos))
    found, covered = zip(*(promises.draw(world, items, share, seed) for seed in range(12)), strict=True)
    return np.array(found)[:, promises.RATES.index(rate), 1].sum(), np.mean(covered)


def test_promises_hold_where_a_head_can_learn_copies_by_heart():
    random, truth = np.random.default_rng(0), np.arange(1200) // 4
    features = 3 * random.normal(size=(300, 200))[truth] + 0.3 * (truth % 2)[:, None]
    pictures = random.integers(256, size=(300, 1, 12, 12), dtype=np.uint8)[truth]
    world = promises.World(Pixels(pictures, truth % 2, np.arange(1200)), features, truth)
    broken, covered = broken_and_covered(world, 120, 0.5, 0.1)
    assert broken <= 1
    assert covered > 0.92


def test_promises_hold_on_a_long_tail():
    broken, covered = broken_and_covered(promises.long_tail(1200, 30), 750, 0.2, 0.05)
    assert broken <= 1
    assert covered > 0.93


@pytest.mark.parametrize("framing", ["stretch", "pad", "crop"])
def test_only_a_crop_hides_the_ends_of_a_picture(framing):
    pictures = np.random.default_rng(0).integers(100, size=(100, 16, 48), dtype=np.uint8)
    pictures[:, :, :6] = 255
    prepared = prepare(
        DataSet(Images(list(pictures), ["a", "b"] * 50), "ab"), Recipe(size=16, width=0.1, framing=framing)
    )
    assert (prepared.training.values.max() > 200) == (framing != "crop")
    served = {prepared.preprocessing.pixels(Image.fromarray(picture)).tobytes() for picture in pictures}
    assert prepared.training.values[0].tobytes() in served


@pytest.mark.parametrize("several", [False, True])
def test_misplaced_class_names_are_refused_but_a_weak_model_is_not(several):
    truth = np.arange(40) % 4
    labels = np.eye(4, dtype=bool)[truth] if several else truth
    with pytest.raises(DataError, match=r"--classes a,c,b,d$"):
        check_class_order(np.eye(4)[[0, 2, 1, 3]][truth], labels, "abcd")
    for answers in ([0, 1, 2, 3], [1, 1, 3, 3], [2, 2, 2, 2]):
        check_class_order(np.eye(4)[answers][truth], labels, "abcd")


def test_doubtful_readings_neither_train_nor_certify(tmp_path):
    Image.fromarray(np.arange(0, 16000, 250, np.uint16).reshape(8, 8)).save(tmp_path / "scan.png")
    images = Images([tmp_path / "scan.png", *[np.zeros((8, 8), np.uint8)] * 99], None)
    assert len(images.load(GREY, ())) == 99
    with pytest.raises(DataError, match=r"1 of 5 images may be read wrongly, such as .*scan\.png"):
        replace(images, sources=images.sources[:5]).load(GREY, ())


def test_provenance_keeps_public_names_alone():
    kept = {"model": "hf/microsoft/resnet-50", "recipe": {"arch": "convnet"}}
    assert without_paths(kept) == kept
    assert without_paths({"recipe": {"arch": "hf//home/me/net"}}) == {"recipe": {"arch": "local"}}


def test_a_picked_photo_is_never_a_trial_nor_held_out_and_never_trains_against_its_own_item():
    rows = np.arange(120)
    data = Pixels(np.zeros((120, 1, 2, 2), np.uint8), rows % 2, rows, items=rows // 2, picked=rows % 4 != 0)
    assert sorted(one_of_each(data).files) == list(range(0, 120, 4))
    rest, chosen = split_by_item(data, 0.5, 0)
    assert len(chosen) == 15 and not chosen.picked.any()
    assert set(rest.items) == set(range(60)) - set(chosen.items)
