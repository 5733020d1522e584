"""What `ap2 train` tells a newcomer who has few, unbalanced photos."""

import re
from pathlib import Path

import numpy as np
import pytest

from ap2serve import Predictor
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.parts import divide
from ap2zoo.commands import train
from ap2zoo.evaluation import metrics
from ap2zoo.training.learner import Learner
from tests.zoo.shapes import class_folders


@pytest.fixture(scope="module")
def trained(ap2, tmp_path_factory):
    folder, judged_on, build = tmp_path_factory.mktemp("summary"), [], Learner.__init__
    photos = class_folders(folder / "photos", 300, names=["common", "other", "rare"])
    for file in sorted((photos / "rare").iterdir())[25:]:
        file.unlink()

    def watched(learner, prepared, *arguments):
        judged_on.extend(prepared.validation.files)
        build(learner, prepared, *arguments)

    divided = []
    options = [
        "--arch",
        "convnet",
        "--size",
        8,
        "--width",
        0.25,
        "--epochs",
        3,
        "--batch-size",
        16,
        "--effort",
        0.001,
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "__init__", watched)
        patch.setattr(
            train, "divide", lambda *given, **kind: divided.append(divide(*given, **kind)) or divided[0]
        )
        result = ap2("train", "--data", photos, "--out", folder / "model", "--no-input-noise", *options)
    assert result.exit_code == 0, result.output
    files = {
        name: sorted(Path(file).relative_to(photos).as_posix() for file in part.files)
        for name, part in divided[0]._asdict().items()
        if part
    }
    return folder, result.stderr, files, judged_on


def test_the_held_out_files_give_the_recorded_figures(trained):
    folder, _, files, _ = trained
    reply = Predictor.load(folder / "model").predict([folder / "photos" / name for name in files["held_out"]])
    probabilities = np.array([answer.probabilities for answer in reply.predictions])
    truth = [reply.classes.index(name.split("/")[0]) for name in files["held_out"]]
    recorded = open_bundle(folder / "model/1").manifest.quality["ap2"]["nll"]
    assert metrics.Judged(probabilities, np.array(truth)).log_losses.mean() == pytest.approx(
        recorded, rel=1e-3
    )


def test_the_epoch_is_chosen_without_the_held_out_files(trained):
    folder, printed, files, judged_on = trained
    assert sorted(judged_on) == [str(folder / "photos" / name) for name in files["fitting"]]
    assert not set(files["fitting"]) & set(files["held_out"])
    losses = [float(loss) for loss in re.findall(r"%, loss ([\d.]+)", printed)]
    assert losses[int(re.search(r"Keeping epoch (\d)", printed)[1]) - 1] == min(losses)


def test_the_rare_class_s_recall_uses_all_its_validation_images(trained):
    folder, printed, files, _ = trained
    rare = [folder / "photos" / name for part in files.values() for name in part if name.startswith("rare/")]
    hits = sum(
        answer.label == "rare" for answer in Predictor.load(folder / "model").predict(rare).predictions
    )
    assert re.search(rf"\nrare +{len(rare)} +{hits / len(rare):.1%} ", printed)


def test_the_bundle_holds_no_names_or_paths(trained):
    folder, _, files, _ = trained
    content = b"".join(file.read_bytes() for file in (folder / "model/1").iterdir())
    assert not any(name.encode() in content for name in [folder.name, *files["held_out"], *files["fitting"]])


def test_a_later_evaluation_leaves_out_the_training_images(ap2, trained):
    folder, _, files, _ = trained
    quick = ["--methods", "ap1", "--reference-images", 0]
    result = ap2("evaluate", "--model", folder / "model", "--data", folder / "photos", *quick)
    assert f"Left out {225 - sum(map(len, files.values()))} of 225 images" in result.stderr


def test_odds_of_four_to_one_bring_the_advice_to_balance(trained):
    assert re.search(r"has 100 images, and 'rare' only 25\. .*--balance", trained[1])
