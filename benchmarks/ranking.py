"""How well a score tells two sets of images apart."""

from ap2zoo.calibration.statistics import shares_below


def auroc(familiar, strange):
    """The chance that a strange image scores higher than a familiar one; a tie counts half."""
    return float(shares_below(strange, familiar).mean())
