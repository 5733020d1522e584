"""Makes tests/fixtures/bundle-vN for the current format, with the answers that it gives. Never for a released one."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn

from ap2serve import Predictor
from ap2serve.bundle.manifest import FORMAT_VERSION
from tests.surface import FIXTURES
from tests.zoo.models import export
from tests.zoo.shapes import CLASSES, class_folders

REQUESTS = [
    {"coverage": 0.9},
    {"method": "ap1", "embedding": True},
    {"method": "mc-5", "seed": 1},
    {"calibration": "none"},
]

if __name__ == "__main__":
    torch.manual_seed(0)
    stem = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU()
    rest = nn.Conv2d(4, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, len(CLASSES))
    folder = FIXTURES / f"bundle-v{FORMAT_VERSION}"
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        photos = class_folders(Path(scratch), 60)
        options = {"calibration_data": photos, "effort": 0.002, "input_noise": False, "precision": "int8"}
        export(nn.Sequential(*stem, nn.Dropout(0.2), *rest), folder, **options)
        picture = shutil.copy(min(photos.glob("*/*.png")), folder / "picture.png")
    predictor = Predictor.load(folder)
    cases = [
        {
            "options": given,
            "prediction": predictor.predict([picture], **given)
            .predictions[0]
            .model_dump(exclude={"name"}, exclude_none=True),
        }
        for given in REQUESTS
    ]
    (folder / "answers.json").write_text(json.dumps(cases, indent=1) + "\n")
