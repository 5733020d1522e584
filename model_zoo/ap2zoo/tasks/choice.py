"""Which image task a trained model has, from how it ends."""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ap2serve.errors import OptionError
from ap2zoo.errors import ModelError
from ap2zoo.frontends.pytorch.agreement import Outputs
from ap2zoo.frontends.pytorch.trace import Traced
from ap2zoo.frontends.source import Source
from ap2zoo.ir.network import Network
from ap2zoo.passes.endings import ends_in_sigmoid, with_two_logits, without_final_sigmoid
from ap2zoo.passes.simplify import simplify
from ap2zoo.publish.task import Task
from ap2zoo.tasks.classification import CLASSIFICATION
from ap2zoo.tasks.multilabel import MULTILABEL

log = logging.getLogger(__name__)

TaskName = Literal["classification", "multilabel"]
TASKS = {task.name: task for task in (CLASSIFICATION, MULTILABEL)}


class Choice(NamedTuple):
    task: Task
    network: Network  # simplified, with a logit for each class
    outputs: Outputs  # what the source's own model gives


def image_task(name: str) -> Task:
    if name not in TASKS:
        raise OptionError(f"task must be {' or '.join(TASKS)}, not {name!r}.")
    return TASKS[name]


def choose_task(source: Source, traced: Traced, classes: Sequence[str], wish: str | None) -> Choice:
    if source.problem_type == "regression" and wish is None:
        raise ModelError(
            f"The config of {source.name} says that it was trained for regression, so its outputs are no logits. "
            "If they are, give --task."
        )
    sigmoid = traced.ending == "sigmoid" or ends_in_sigmoid(traced.network)
    network, several = simplify(without_final_sigmoid(traced.network)), traced.network.output.shape != (1,)
    declared = sigmoid or source.problem_type == "multi_label_classification"
    task = image_task(wish or (MULTILABEL if declared and several else CLASSIFICATION).name)
    if traced.ending == "softmax" and not several:
        raise ModelError("The model ends in a softmax of one logit, which is always 1. Remove the softmax.")
    if task is MULTILABEL and (traced.ending == "softmax" or not several):
        reason = "ends in a softmax" if several else "has one logit"
        raise OptionError(
            f"The model {reason}, so it gives each image one class. Give --task classification."
        )
    if not several and len(classes) == 2:
        log.info("One logit: its sigmoid is the probability of %r, and the rest that of %r", *classes[::-1])
        network = with_two_logits(network)
    elif task is MULTILABEL:
        log.info("Multi-label: each class has a sigmoid of its own")
    elif declared and several:
        log.warning("The model looks multi-label. As a classification, a softmax takes its sigmoids' place.")
    for_softmax = several and task is CLASSIFICATION
    return Choice(task, network, "sigmoids" if sigmoid else "softmax" if for_softmax else "sigmoid logits")
