"""How much work calibration does. It follows from the network's size, never from a clock, so runs repeat."""

from typing import NamedTuple

from ap2zoo.calibration.matching import Steps

# In multiply-adds. Together they take a few minutes on two cores.
_SAMPLING_WORK = 5e12
_LEAST_SAMPLING_WORK = 2.5e12
_FITTING_WORK = 2e11
_LEVELLING_WORK = 1.5e11  # images times the cost of one pass
_HEAD_WORK = 2e6  # steps times classes
_HEAD_BATCH_LOGITS = 16_000  # each is held at every point, so larger batches fall far out of cache
_MOST_SAMPLED_LOGITS = 1e8  # they are all held in memory, a few times over


class Budget(NamedTuple):
    images: int
    samples: int
    steps: Steps


def budget(cost: int, classes: int, available: int, effort: float) -> Budget:
    """For a network whose noisy part takes `cost` multiply-adds. Many images teach more than many samples."""
    passes = min(effort * _SAMPLING_WORK / cost, _MOST_SAMPLED_LOGITS / classes)
    fewest = _clamp(_LEAST_SAMPLING_WORK / cost / 32, 16, 64)
    images = min(available, _clamp(min(passes / 32, effort * 6000), fewest, available))
    samples = _clamp(min(passes, effort * 600_000) / images, 32, 512)
    fitted_images = min(effort * _FITTING_WORK / cost, effort * 16_000)
    batch = _clamp(fitted_images / 400, 4, 32)
    head_steps = _clamp(effort * min(_HEAD_WORK / classes / 10, 3000), 20, 100_000)
    head_batch = _clamp(_HEAD_BATCH_LOGITS / classes, 8, 64)
    body_steps = _clamp(fitted_images / batch, 10, 100_000)
    levelled_images = _clamp(effort * min(_LEVELLING_WORK / cost, 256), 16, images)
    return Budget(images, samples, Steps(body_steps, batch, head_steps, head_batch, levelled_images))


def _clamp(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))
