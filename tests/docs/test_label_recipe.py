import subprocess
from pathlib import Path

import numpy as np

from tests.docs.label_recipe import suspects
from tests.docs.test_examples import folder  # noqa: F401
from tests.serve.helpers import AP2


def test_the_recipe_puts_planted_labels_among_its_first_suspects(folder):  # noqa: F811
    random, photos = np.random.default_rng(0), sorted(folder.glob("photos/*/*.png"))
    for number, photo in enumerate(random.choice(photos, 15, replace=False)):
        wrong = random.choice(sorted({other.parent for other in photos} - {photo.parent}))
        photo.rename(wrong / f"planted-{number}.png")
    flags = ["--embedding", "--method", "ap1", "--threads", "1", "--out", folder / "scores.parquet"]
    subprocess.run([*AP2, "predict", folder / "photos", *flags], check=True, capture_output=True)
    first = suspects(folder / "scores.parquet")[:30]
    assert sum(Path(name).name.startswith("planted") for name in first) >= 10
