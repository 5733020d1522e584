"""Rules for nodes that only move values."""

from ap2zoo.rules.table import RULES, Rule

RULES["reshape"] = Rule(
    plain=lambda layer, x: x.reshape(-1, *layer.shape),
    moments=lambda layer, x: x.map(lambda values: values.reshape(-1, *layer.shape)),
)
