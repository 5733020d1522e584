"""Zip and tar archives and Hugging Face's Parquet files, unpacked into a folder that lasts as long as the process."""

import atexit
import io
import json
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ap2serve.errors import DataError
from ap2serve.text import listed, quoted
from ap2serve.text_files import codec_name
from ap2zoo.data.options import DataOptions
from ap2zoo.data.splits import split_mentioned

MAX_FILES, MAX_BYTES = 500_000, 20 * 10**9

_PACKED = re.compile(r"(.+?)\.(zip|tar|tgz|tar\.(gz|bz2|xz)|parquet)", re.IGNORECASE)
_SHARDS = ("*-of-*.parquet", "*/*-of-*.parquet")  # as in data/train-00000-of-00002.parquet
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError)

_Files = Iterator[tuple[str, IO[bytes]]]


def unpacked(path: Path, options: DataOptions) -> Path:
    """The path itself, unless it is packed."""
    if path.is_file() and path.suffix.lower() in (".7z", ".rar", ".zst", ".arrow"):
        raise DataError(
            f"{path} is packed in a way that is not read. Give a folder, zip, tar or Parquet file."
        )
    packed = _PACKED.fullmatch(path.name) if path.is_file() else None
    shards = sorted(file for pattern in _SHARDS for file in path.glob(pattern)) if path.is_dir() else []
    if not packed and not shards:
        return path
    kind, encoding = packed[2].lower() if packed else "parquet", codec_name(options.encoding or "utf-8")
    if kind == "parquet":
        files = _parquet_files(shards or [path], options.image_column)
    else:
        files = (_zip_files if kind == "zip" else _tar_files)(path, encoding)
    temporary = temporary_folder()
    folder = Path(temporary, packed[1].strip(".") if packed else path.resolve().name)
    try:
        _write(files, folder, path)
    except UnicodeError as error:
        raise DataError(
            f"The names in {path} are not in {encoding}. Give their --encoding, such as cp850, or unpack it yourself."
        ) from error
    except (*_DAMAGE, zipfile.BadZipFile, tarfile.TarError) as error:
        raise DataError(
            f"{path} cannot be unpacked into {temporary}: {error}\n"
            "Fetch it again if it is damaged. If that disk is full, point TMPDIR at another."
        ) from error
    return folder


def temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="ap2-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def without_temporary_folder(file: str) -> str:
    """For a report, which outlasts it."""
    return re.sub(rf"^{re.escape(tempfile.gettempdir())}.ap2-\w+[/\\]", "", file)


def _write(files: _Files, folder: Path, source: Path) -> None:
    """Only plain files are ever made, so no link can lead out of the folder."""
    folder.mkdir(exist_ok=True)
    for name, content in files:
        file = folder / name.replace("\\", "/")
        if not file.is_relative_to(folder) or ".." in file.relative_to(folder).parts:
            raise DataError(f"{source} holds {quoted(name)}, which lies outside it. Pack the folder again.")
        file.parent.mkdir(parents=True, exist_ok=True)
        with content, file.open("xb") as copy:
            shutil.copyfileobj(content, copy)


def _check_limits(source: Path, count: int, size: int) -> None:
    if count > MAX_FILES or size > MAX_BYTES:
        raise DataError(
            f"{source} unpacks to more than the limit of {MAX_FILES:,} files or {MAX_BYTES / 1e9:g} GB. "
            "Unpack it yourself, and give the folder."
        )


def _zip_files(path: Path, encoding: str) -> _Files:
    with zipfile.ZipFile(path, metadata_encoding=encoding) as archive:
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        # zipfile reads no more than a member declares.
        _check_limits(path, len(members), sum(member.file_size for member in members))
        yield from ((member.filename, archive.open(member)) for member in members)


def _tar_files(path: Path, encoding: str) -> _Files:
    with tarfile.open(path, encoding=encoding, errors="strict") as archive:
        size = 0
        for count, member in enumerate(archive, 1):
            _check_limits(path, count, size := size + member.size)
            if not member.isfile() and not member.isdir():
                raise DataError(
                    f"{path} holds {quoted(member.name)}, a link or a device. Unpack it yourself, and give the folder."
                )
        yield from ((member.name, file) for member in archive if (file := archive.extractfile(member)))


def _parquet_files(shards: list[Path], image_column: str | None) -> _Files:
    """A folder for each split, with its images and a metadata.jsonl of the other columns."""
    try:
        from pyarrow.parquet import read_metadata
    except ImportError as error:
        raise DataError(f"{shards[0]} is Parquet, which needs pyarrow. Install the extra `bulk`.") from error
    if len(versions := sorted({str(shard.parent) for shard in shards})) > 1:
        raise DataError(f"{listed(versions)} each hold Parquet files. Give one of them as --data.")
    count, size = sum(read_metadata(shard).num_rows for shard in shards), 0
    _check_limits(shards[0], count, size)
    lines: dict[str, list[str]] = {}
    for shard in shards:
        split: str = split_mentioned(shard.stem) or "data"
        records = lines.setdefault(split, [])
        for image, record in _parquet_rows(shard, image_column):
            _check_limits(shard, count, size := size + len(image["bytes"]))
            name = f"{len(records)}-{Path(image.get('path') or 'image').name[-100:]}"
            records.append(json.dumps(record | {image_column or "file_name": name}, default=str))
            yield f"{split}/{name}", io.BytesIO(image["bytes"])
    for split, records in lines.items():
        yield f"{split}/metadata.jsonl", io.BytesIO("\n".join(records).encode())


def _parquet_rows(shard: Path, image_column: str | None) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each row's image, and its other cells. Classes are stored as numbers, and named in the schema."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(shard) as file:
        schema = file.schema_arrow
        images = [field.name for field in schema if str(field.type).startswith("struct<bytes:")]
        chosen = [name for name in images if image_column in (None, name)]
        if len(chosen) != 1:
            raise DataError(
                f"{shard} needs one column of images as Hugging Face stores them, and has {listed(images) or 'none'}. "
                "Choose one with --image-column. Save a table of paths or numbers as CSV."
            )
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {})
        for batch in file.iter_batches(64):
            for row in batch.to_pylist():
                if not (row[chosen[0]] or {}).get("bytes"):
                    raise DataError(f"{shard} has a row without its image. Give the images' folder instead.")
                yield (
                    row[chosen[0]],
                    {k: _named(v, features.get(k)) for k, v in row.items() if k not in images},
                )


def _named(cell: Any, feature: Any) -> Any:
    if isinstance(cell, list) and feature:
        inner = feature[0] if isinstance(feature, list) else feature.get("feature")
        return [_named(value, inner) for value in cell]
    if isinstance(cell, int) and feature and "names" in feature:
        return (
            feature["names"][cell] if 0 <= cell < len(feature["names"]) else None
        )  # -1 hides a test's labels
    return cell
