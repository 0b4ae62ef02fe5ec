"""Finding data files, and reading their rows as they were written."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import datasets
import fsspec

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".md", ".parquet")
csv.field_size_limit(2**30)  # A cell may hold a whole document.


def kind_of(file: str) -> str:
    """Return the file's suffix, apart from that of its compression."""
    return PurePath(re.sub(r"\.(gz|zst|bz2|xz)$", "", file.lower())).suffix


def files_of(path: str) -> list[str]:
    """Return the files that a path, a URL or a pattern names, or a data set's training files."""
    system, name = fsspec.url_to_fs(path)
    found = [name] if system.isfile(name) else sorted(filter(system.isfile, system.glob(name)))
    if found:
        return [system.unstrip_protocol(file).removeprefix("file://") for file in found]
    if kind_of(path) in SUFFIXES or "*" in path:
        raise FileNotFoundError(f"No file matches {path}.")
    splits = datasets.load_dataset_builder(name if system.isdir(name) else path).config.data_files
    if "train" not in splits:
        raise ValueError(f"{path} has no train split, only {list(splits)}. Name its files.")
    return list(splits["train"])


def rows_of(file: str) -> Iterator[tuple[str, Any]]:
    """Yield the place of each row, and the row for `record_of`.

    Arrow would give all rows one schema: it adds keys, and makes numbers or dates of text. So
    `datasets` reads only Parquet, which has a schema already.
    """
    kind = kind_of(file)
    if kind == ".parquet":
        for number, row in enumerate(datasets.Dataset.from_parquet(file), start=1):
            yield f"{file}, row {number}", without_nulls(row)
        return
    options = {"encoding": "utf-8-sig", "errors": "surrogateescape", "compression": "infer"}
    with fsspec.open(file, "rt", expand=False, **options) as lines:
        first = next((line for line in lines if line.strip()), "")
        lines.seek(0)
        if kind in (".txt", ".md") and not first.startswith('{"'):
            yield file, {"text": lines.read().rstrip()}
        elif kind in (".csv", ".tsv"):
            delimiter = max("\t,;" if kind == ".tsv" else ",;\t", key=first.count)
            table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                filled = (cells for cells in table if "".join(cells).strip())
                header = next(filled, [])
                if len(named := [name for name in header if name]) > len(set(named)):
                    raise csv.Error("two columns have the same name")
                for cells in filled:
                    row = dict(zip(header, cells, strict=False))
                    row[None] = "".join(cells[len(header) :]).strip()
                    yield f"{file}, line {table.line_num}", {k: v for k, v in row.items() if v}
            except csv.Error as error:
                raise ValueError(f"{file}, line {table.line_num}: not CSV ({error}).") from None
        elif first.lstrip().startswith("[") or first.strip() == "{":
            try:
                rows = json.load(lines)
            except json.JSONDecodeError as error:
                raise ValueError(f"{file}, line {error.lineno}: not JSON ({error.msg}).") from None
            for number, row in enumerate(rows if isinstance(rows, list) else [rows], start=1):
                yield f"{file}, row {number}", json.dumps(row)
        else:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield f"{file}, line {number}", line


def record_of(row: Any) -> dict[str, Any]:
    """Return a row as a dictionary, with keys in lower case and no nulls."""
    try:
        if isinstance(row, str):
            row = json.loads(row.encode(), parse_constant=lambda _: None)  # pandas' NaN is null.
        json.dumps(row, ensure_ascii=False, default=str).encode()
    except UnicodeError:
        raise ValueError("it has a broken character. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON at column {error.pos + 1} ({error.msg})") from None
    if not isinstance(row, dict):
        raise ValueError("it must be one JSON object")
    if None in row:
        raise ValueError("it has more cells than the header. Put quotes around its text")
    return {key.strip().lower(): value for key, value in row.items() if value is not None}


def without_nulls(value: Any) -> Any:
    """Remove the keys that Parquet gives a row only because another row has them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
