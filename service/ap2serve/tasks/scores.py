"""From an image task's samples to its scores, and from those to the columns of a reply."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ap2serve.inference.options import Options
from ap2serve.inference.sampling import sample_means
from ap2serve.inference.task import RANKING, Columns, refuse_overflow
from ap2serve.methods import Method
from ap2serve.promises.scores import UNFAMILIAR_ABOVE, Floats, Scores

# The fields that every image task gives.
PER_IMAGE = ("entropy", "mutual_information", "novelty", "unfamiliar", "review_reason")
PER_CLASS = ("probabilities", "variances", "logit_means", "logit_variances")


def tally_scores(
    samples: Iterable[Floats],
    read: Callable[[Floats], tuple[Floats, Floats]],
    outcomes: Callable[[Floats], Floats] = np.asarray,
) -> Columns:
    """`read` gives the probabilities and the entropy of each sample's logits. An entropy sums over `outcomes`."""

    def terms(logits: Floats) -> tuple[Floats, ...]:
        probabilities, entropies = read(logits)
        return logits, logits**2, probabilities, probabilities**2, entropies

    logits, logit_squares, probabilities, squares, sample_entropy = sample_means(terms, samples)
    chances = outcomes(probabilities)
    entropy = np.abs((chances * np.log(np.maximum(chances, 1e-300))).sum(1))
    return {
        "probabilities": probabilities,
        "logit_means": logits,
        "entropy": entropy,
        "variances": np.maximum(squares - probabilities**2, 0),
        "logit_variances": np.maximum(logit_squares - logits**2, 0),
        "mutual_information": np.maximum(entropy - sample_entropy, 0),
    }


def score_columns(scores: Scores, method: Method, options: Options, **own: NDArray[Any] | None) -> Columns:
    """A task's `own` columns, and those that every image task has."""
    lists: Columns = {field: values for field in PER_CLASS if (values := getattr(scores, field)) is not None}
    refuse_overflow(lists.values())
    ranking, novelty = np.argsort(-scores.probabilities, axis=1, kind="stable"), scores.novelty
    if options.top_k is not None:
        likeliest = ranking[:, : options.top_k]
        lists = {field: np.take_along_axis(values, likeliest, axis=1) for field, values in lists.items()}
        lists["class_indices"] = likeliest
    columns = {
        **own,
        **lists,
        "entropy": scores.entropy,
        "mutual_information": scores.mutual_information,
        "novelty": novelty,
        "unfamiliar": None if novelty is None else novelty > UNFAMILIAR_ABOVE,
        "review_reason": np.full(len(ranking), None),
        "embedding": scores.embedding if options.embedding and method == options.method else None,
        RANKING: ranking,
    }
    return {field: values for field, values in columns.items() if values is not None}
