"""Tiny vision transformers, with attention written in each of the usual ways."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from tests.zoo.models import export
from tests.zoo.shapes import CLASSES, class_folders

WIDTH, HEADS, TOKENS = 32, 2, 5


class Attention(nn.Module):
    """With one joint projection, as in timm."""

    def __init__(self, rate, fused):
        super().__init__()
        self.qkv, self.proj, self.drop = (
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Dropout(rate),
        )
        self.bias, self.fused = nn.Parameter(torch.randn(1, HEADS, TOKENS, TOKENS)), fused

    def forward(self, x):
        batch = x.shape[0]
        q, k, v = self.qkv(x).reshape(batch, TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, self.bias, self.drop.p * self.training)
        else:
            mixed = self.drop(((q * 0.25) @ k.transpose(-2, -1) + self.bias).softmax(-1)) @ v
        return self.proj(mixed.transpose(1, 2).reshape(batch, TOKENS, WIDTH))


class Block(nn.Module):
    def __init__(self, rate=0.1, attention_rate=0.1, depth_rate=0.0, fused=True, activation=nn.GELU):
        super().__init__()
        self.attention = nn.Sequential(
            nn.LayerNorm(WIDTH), Attention(attention_rate, fused), nn.Dropout(rate)
        )
        hidden = nn.Linear(WIDTH, 2 * WIDTH), activation(), nn.Linear(2 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *hidden, nn.Dropout(rate))
        self.gamma, self.keep = nn.Parameter(1 + torch.rand(WIDTH)), 1 - depth_rate

    def forward(self, x):
        for branch in (self.attention, self.mlp):
            step = branch(x) * self.gamma
            if self.training and self.keep < 1:
                step = step.div(self.keep) * (torch.rand(x.shape[0], 1, 1) + self.keep).floor()
            x = x + step
        return x


class TokensFirst(nn.Module):
    """torch's own encoder in its default layout, with a constant added and a token picked in that layout too."""

    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.positions = nn.Parameter(torch.randn(TOKENS, 1, WIDTH))

    def forward(self, x):
        x = self.encoder(x.permute(1, 0, 2) + self.positions)
        return torch.stack([x[0], x[1:].mean(0)], 1)


class Pooled(nn.Module):
    """A learnt query attends to the tokens, of which a mask hides the first."""

    def __init__(self):
        super().__init__()
        self.drop, self.query = nn.Dropout(0.1), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, 0.1, batch_first=True)

    def forward(self, x):
        x, hidden = self.drop(x), torch.arange(TOKENS)[None] == 0
        return self.attention(self.query.repeat(x.shape[0], 1, 1), x, x, attn_mask=hidden)[0]


class Transformer(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.patches, self.blocks = nn.Conv2d(1, WIDTH, 5, 5), nn.Sequential(*blocks)
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.positions = nn.Parameter(torch.randn(1, TOKENS, WIDTH) / 2)
        self.norm, self.classifier = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(CLASSES))

    def forward(self, x):
        patches = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), patches], 1) + self.positions
        return self.classifier(self.norm(self.blocks(tokens))[:, 0])


if __name__ == "__main__":  # for tests/cuda_stand_in, whose environment has no torch
    torch.manual_seed(0)
    model = Transformer(*(Block(0, 0) for _ in range(4)), Block(), Block(depth_rate=0.1))
    with tempfile.TemporaryDirectory() as folder:
        export(model, sys.argv[1], calibration_data=class_folders(Path(folder), 45), effort=0.002)
