"""Label files in JSON or CVAT's XML, as the rows that a CSV file of them would have."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ap2serve.errors import DataError
from ap2serve.text_files import Row
from ap2zoo.data.label_columns import NoLabels

SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml")


def record_rows(text: str, path: Path, is_image: Callable[[str], bool]) -> list[Row]:
    """A header, then a row for each record. Rows are numbered by line in JSON Lines, and else by record."""
    if path.suffix.lower() == ".xml":
        numbered: list[tuple[int, Any]] = list(enumerate(_cvat_records(text, path), 1))
    elif path.suffix.lower() == ".json":
        whole = _parsed(text, path, 1)
        if isinstance(whole, dict) and isinstance(whole.get("images"), list):
            whole = _coco_records(whole, path)
        elif isinstance(whole, dict):
            whole = [whole] if "data" in whole else [{"path": key, "label": whole[key]} for key in whole]
        numbered = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    else:
        lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
        numbered = [(number, _parsed(line, path, number)) for number, line in lines if line.strip()]
    if not numbered or not all(isinstance(record, dict) for _, record in numbered):
        raise NoLabels(f"{path} is not a list of objects that each name an image and its label.")
    try:
        records = [(number, flat) for number, record in numbered for flat in _flattened(record, is_image)]
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not laid out as Label Studio exports it ({error!r}).") from error
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    return [
        Row(0, keys),
        *(Row(number, [_cell(record.get(key)) for key in keys]) for number, record in records),
    ]


def _coco_records(whole: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    """An image's labels are the categories of its annotations."""
    try:
        names = {category["id"]: category["name"] for category in whole.get("categories", ())}
        records = {image["id"]: {"path": image["file_name"], "label": []} for image in whole["images"]}
        annotations = [found for found in whole.get("annotations", ()) if "category_id" in found]
        for annotation in annotations:
            records[annotation["image_id"]]["label"].append(names[annotation["category_id"]])
    except (KeyError, TypeError) as error:
        raise DataError(
            f"{path} is not laid out as COCO's format asks ({error!r}). Export it again."
        ) from error
    # Among boxes, an image with none is a class without a name. It must not pass for one that nobody has labelled.
    marks = {} if any(any(found.get("bbox") or ()) for found in annotations) else {"annotation_id": 1}
    return [record | marks for record in records.values()] if annotations else []


def _cvat_records(text: str, path: Path) -> list[dict[str, Any]]:
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise DataError(f"{path} is not XML: {error}.") from error
    if root.find("image/tag") is None and root.tag == "annotations":
        raise DataError(
            f"{path} is CVAT's, and has no tags, which are what labels a whole image. "
            "Tag the images and export them as CVAT for images. To use the classes of boxes, export as COCO."
        )
    return [
        {
            "path": image.get("name"),
            "label": [tag.get("label") for tag in image.findall("tag")],
            "subset": image.get("subset"),
            "annotation_id": 1,
        }
        for image in root.findall("image")
    ]


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {first_line + error.lineno - 1} is not JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path} is nested too deeply, or has a number that is too long.") from error


def _flattened(record: dict[str, Any], is_image: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
    """A Label Studio task gives a record for each annotation. Its predictions are no labels."""
    annotations = record.get("annotations", record.get("completions"))
    if not isinstance(record.get("data"), dict) or annotations is None:
        yield record
        return
    images = {key: value for key, value in record["data"].items() if is_image(str(value))} or record["data"]
    made = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    if not made:
        yield images | {"annotation_id": None}
    for annotation in [annotation for annotation in made if annotation.get("ground_truth")] or made:
        choices: dict[str, list[str]] = {}
        for result in annotation["result"]:
            if result["type"] == "choices":
                choices.setdefault(str(result["from_name"]), []).extend(result["value"]["choices"])
        yield images | choices | {"annotation_id": annotation.get("id", 0)}


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
