"""Rows as Label Studio's tasks, for a project whose `Choices` is named `choice` and whose `Image` is named `image`."""

from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from ap2serve.bulk.job import Job
from ap2serve.bulk.paths import is_remote

LOCAL_FILES = "/data/local-files/?d="
COLUMNS = ["name", "label", "labels", "confidence"]


def task(row: dict[str, Any], job: Job, url_prefix: str) -> dict[str, Any]:
    name = row["name"]
    url = name if is_remote(name) else url_prefix + quote(PurePath(name).as_posix().lstrip("/"))
    choices = [row["label"]] if row["labels"] is None else row["labels"]
    result = {"from_name": "choice", "to_name": "image", "type": "choices", "value": {"choices": choices}}
    prediction = {"model_version": f"{job.model}/{job.version}", "result": [result] if choices else []}
    score = {} if row["confidence"] is None else {"score": row["confidence"]}
    return {"data": {"image": url}, "predictions": [prediction | score]}
