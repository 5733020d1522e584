"""Learns from damaged copies of the fitting images how accuracy follows what a server can see."""

import logging
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ap2serve.methods import Method
from ap2serve.promises.accuracy import AccuracyFit, signs, traffic_of, why_no_estimate
from ap2serve.promises.scores import UNFAMILIAR_ABOVE
from ap2zoo.calibration.evidence import Evidence, Scored
from ap2zoo.data import damage

log = logging.getLogger(__name__)

# Each kind with a middling, a strong and a slight level: a small budget reaches only the first of them.
_DAMAGE: dict[damage.Damage, tuple[float, float, float]] = {
    damage.noise: (0.05, 0.1, 0.02),
    damage.blur: (2.5, 4, 1.5),
    damage.fading: (0.55, 0.75, 0.3),
    damage.rotation: (16, 30, 8),
    damage.banding: (5, 3, 8),
    damage.stripes: (0.05, 0.1, 0.02),
    damage.zoom: (1.4, 1.8, 1.15),
    damage.haze: (0.35, 0.6, 0.15),
    damage.sharpening: (2.5, 5, 1),
    damage.shear: (0.3, 0.6, 0.15),
    damage.blotches: (0.1, 0.2, 0.05),
    damage.exposure: (2, 3, 1.4),
    damage.shift: (0.1, 0.2, 0.05),
}
_WORK = 3e12  # multiply-adds: about 650 images of a ResNet-50
_FEWEST_A_CASE, _MOST_A_CASE = 32, 300
_PRIOR_IMAGES = 3  # hold each class to the mean of all
_SMALL_DROP = 0.1  # errors count relative to a case's drop plus this, so that ruined cases do not rule
_ALERT_ABOVE = 0.05  # the gap at which Ap2AccuracyDrop fires
_MOST_UNNOTICED = 0.1  # of the accuracy that is lost in clear drops


class _Answers(NamedTuple):
    probabilities: NDArray[Any]
    unfamiliar: NDArray[Any]
    right: NDArray[Any]


class DamageTrial(NamedTuple):
    """What one kind and level of damage did to one method's answers."""

    kind: str
    change: NDArray[Any]  # in shortfall, collapse and lost accuracy
    lost: NDArray[Any]  # for each image, 1 if its answer became wrong, and −1 if it became right


def damaged_copies(cost: int | None, available: int, effort: float) -> int:
    """How many images the fit may run. `cost` is None where it is unknown, as for an opaque stem."""
    affordable = available if cost is None else min(_WORK / cost, 10 * available)
    return int(effort * max(affordable, len(_DAMAGE) * min(_FEWEST_A_CASE, available)))


def accuracy_estimate(evidence: Evidence) -> dict[str, Any]:
    def answers(scored: Scored) -> dict[str, _Answers]:
        return {
            method: _Answers(
                found.probabilities,
                np.asarray(found.novelty) > UNFAMILIAR_ABOVE,
                found.probabilities.argmax(1) == scored.labels,
            )
            for method, found in scored.scores.items()
        }

    clean = answers(evidence.fitting)
    fit = _undamaged(clean, evidence.fitting.labels)
    cases, trials = _cases(len(evidence.fitting.labels), evidence.copies), []
    for rows, kind, level in tqdm(cases, "Trying damaged images", leave=False, disable=None, delay=1):
        for method, damaged in answers(evidence.damaged(rows, kind, level)).items():
            # Against the same images undamaged, so that their own difficulty cancels.
            before = _Answers(*(part[rows] for part in clean[method]))
            change = _measured(fit, method, damaged) - _measured(fit, method, before)
            trials.append(DamageTrial(kind.__name__, change, before.right.astype(int) - damaged.right))
    fit = with_slopes(fit, np.reshape([trial.change for trial in trials], (-1, 3)))
    if unnoticed := unnoticed_damage(fit, trials):
        log.info("The model gets no estimate of its accuracy without labels. %s", why_no_estimate(unnoticed))
        return {"unnoticed_damage": unnoticed}
    return {"accuracy_estimate": fit}


def unnoticed_damage(fit: AccuracyFit, trials: list[DamageTrial]) -> list[str]:
    """The kinds of damage that clearly cost accuracy and raised no alert, if they add up to more than a fluke."""
    clear = [
        trial
        for trial in trials
        if trial.lost.mean() > max(_SMALL_DROP, 2 * trial.lost.std() / np.sqrt(len(trial.lost)))
    ]
    slopes = [fit.shortfall_slope, fit.collapse_slope]
    unnoticed = [trial for trial in clear if trial.change[:2] @ slopes <= _ALERT_ABOVE]
    hidden, lost = (sum(trial.lost.mean() for trial in some) for some in (unnoticed, clear))
    return sorted({trial.kind for trial in unnoticed}) if hidden > _MOST_UNNOTICED * lost else []


def with_slopes(fit: AccuracyFit, changes: NDArray[Any]) -> AccuracyFit:
    """From rows of shortfall, collapse and lost accuracy. The default slopes count as much as a few cases."""
    weighted = changes / (_SMALL_DROP + np.abs(changes[:, 2:]))
    prior = np.c_[np.eye(2), [fit.shortfall_slope, fit.collapse_slope]]
    rows = np.concatenate([weighted, prior])
    shortfall, collapse = np.linalg.lstsq(rows[:, :2], rows[:, 2])[0].clip(0).round(4).tolist()
    return fit.model_copy(update={"shortfall_slope": shortfall, "collapse_slope": collapse})


def by_predicted_class(
    values: NDArray[Any], predicted: NDArray[Any], labels: NDArray[Any], classes: int
) -> list[float]:
    """Numbers whose mean over each true class's predictions is that class's mean of `values`.

    Plain means would not do: in traffic of one class, the images predicted as another are all doubtful mistakes.
    """
    confusion = np.zeros((classes, classes))
    np.add.at(confusion, (labels, predicted), 1)
    shares, mean = confusion / confusion.sum(1, keepdims=True).clip(1), values.mean()
    totals = np.bincount(labels, values - mean, classes)
    offsets = np.linalg.solve(shares.T @ confusion + _PRIOR_IMAGES * np.eye(classes), shares.T @ totals)
    return list((mean + offsets).round(4).tolist())


def _undamaged(clean: dict[str, _Answers], labels: NDArray[Any]) -> AccuracyFit:
    classes = clean[Method.AP2].probabilities.shape[1]
    predicted = {method: answers.probabilities.argmax(1) for method, answers in clean.items()}
    return AccuracyFit(
        confidences={
            method: by_predicted_class(answers.probabilities.max(1), predicted[method], labels, classes)
            for method, answers in clean.items()
        },
        accuracies=by_predicted_class(clean[Method.AP2].right, predicted[Method.AP2], labels, classes),
        counts=np.bincount(predicted[Method.AP2], minlength=classes).tolist(),
    )


def _measured(fit: AccuracyFit, method: str, answers: _Answers) -> NDArray[Any]:
    found = signs(fit, traffic_of(fit, method, answers.probabilities, answers.unfamiliar))
    return np.array([found.shortfall, found.collapse, found.baseline - answers.right.mean()])


def _cases(images: int, copies: int) -> list[tuple[NDArray[np.int64], damage.Damage, float]]:
    """Each case takes the images after those of the one before."""
    cases = [(kind, levels[step]) for step in range(3) for kind, levels in _DAMAGE.items()]
    size = min(max(copies // len(cases), _FEWEST_A_CASE), _MOST_A_CASE, images)
    chosen = cases[: copies // size]
    return [((np.arange(size) + index * size) % images, *case) for index, case in enumerate(chosen)]
