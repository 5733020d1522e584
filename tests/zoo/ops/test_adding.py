"""The architecture page's worked example, run as it is written."""

import re
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from ap2zoo.ir.converters import CONVERTERS
from ap2zoo.ir.op import OPS
from ap2zoo.ir.translations import TRANSLATIONS
from tests.zoo.models import (
    Around,
    assert_ap1_is_the_model,
    assert_follows_sampling,
    export,
    runtime_of,
)

PAGE = Path(__file__).parents[3] / "docs" / "architecture.md"


def test_one_file_adds_an_op(tmp_path):
    example = re.search(
        r"## Adding an op.*?```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL
    )[1]
    model = Around(
        lambda m, x: m.act(x + m.training * torch.randn_like(x)), act=nn.Mish()
    )  # independent units
    with patch.dict(OPS), patch.dict(CONVERTERS), patch.dict(TRANSLATIONS):
        exec(example, {})
        assert_follows_sampling(model)
        assert_ap1_is_the_model(runtime_of(export(model, tmp_path)), model)
