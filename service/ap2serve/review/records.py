"""What goes into a store, and what comes out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import BaseModel


class Entry(NamedTuple):
    id: str
    model: str
    version: int
    digest: str  # tells this bundle from an earlier one that had its number
    classes: list[str]
    name: str
    data: bytes
    answer: str
    short_list: list[str]
    review_reason: str | None
    promises: str  # the request's `max_error` and `max_miss`, in JSON
    accepted: bool
    audit: bool
    fair: bool  # it was kept whatever it shows, so it is a fair sample of the traffic
    created: float


class Labelled(BaseModel):
    id: str
    model: str
    version: int
    name: str
    label: str | None  # the true one, or None for none of the classes
    answer: str  # the model's
    audit: bool
    fair: bool
    created: float
    labelled_at: float


@dataclass
class Item:
    """`label` is the model's answer, and `short_list` its likeliest classes. A leased audit has neither."""

    id: str
    model: str
    version: str
    name: str
    reason: Literal["audit", "review"]
    label: str | None
    short_list: list[str]
    review_reason: str | None


@dataclass
class Rate:
    """`count` of `audits`. From `low` to `high` is a 95% interval that stays valid under repeated looks."""

    measure: Literal["automated", "error", "miss"]
    class_name: str
    promised: float | None
    audits: int
    count: int
    rate: float
    low: float
    high: float


@dataclass
class VersionStatus:
    """`stopped` says why it accepts nothing. It is `unchecked` if no audit has a label, or one has waited a day."""

    version: str
    stopped: str | None
    unchecked: bool
    rates: list[Rate]


@dataclass
class ModelStatus:
    """`audit_wait_s` is the age of the oldest unlabelled audit. `versions` are those in service, newest first."""

    model: str
    classes: list[str]
    waiting_audits: int
    waiting_reviews: int
    labelled: int
    audit_wait_s: float
    versions: list[VersionStatus]
