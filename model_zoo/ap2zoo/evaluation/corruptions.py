"""Growing damage to images, to see whether confidence falls as accuracy does."""

from typing import NamedTuple

from ap2zoo.data import damage


class Corruption(NamedTuple):
    unit: str
    levels: tuple[float, ...]
    apply: damage.Damage


CORRUPTIONS = {
    "noise": Corruption("standard deviation, pixels from 0 to 1", (0.02, 0.05, 0.1, 0.2), damage.noise),
    "blur": Corruption("radius, % of the width", (1.5, 3, 4.5, 6), damage.blur),
    "rotation": Corruption("degrees", (10, 20, 40, 90), damage.rotation),
}
