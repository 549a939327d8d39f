"""The files that `acc map` reads and writes: CSV, JSON Lines and Parquet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from acc_ray.client.batch import arrow_table
from acc_ray.core.errors import BadInput, suggest
from acc_ray.core.values import MAX_INPUT_BYTES, JsonObject, as_text, parse_json
from acc_ray.journal.home import write_private

MAX_FILE_BYTES = 2**30
HEADER_WITHIN = 30  # rows of title and notes that may stand above it
_FORMATS = {".csv": "csv", ".tsv": "csv", ".txt": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_SEPARATORS = ",;\t|"
_FORMULA = re.compile(r"\s*(?![+-]?\d+([.,]\d+)?$)[=+\-@]|[\t\r]")


def format_of(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise BadInput(f"{path} has an unknown ending. Use one of {', '.join(_FORMATS)}.")
    return _FORMATS[path.suffix.lower()]


def read_table(path: Path, column: str) -> tuple[list[JsonObject], str]:
    """The rows that are not empty, and the column's name as the file spells it."""
    kind = format_of(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes. Split it.")
        if kind == "parquet":
            rows = _read_parquet(path)
        else:
            text = path.read_text(encoding="utf-8-sig")
            rows = _read_csv(text, column) if kind == "csv" else _read_json_lines(text)
        if not rows:
            raise BadInput("it has no rows.")
        return rows, _find(column, dict.fromkeys(name for row in rows for name in row))
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise BadInput(f'{path} is not UTF-8 text. Save it as UTF-8 (in Excel: "CSV UTF-8").') from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def write_table(path: Path, rows: Sequence[JsonObject]) -> None:
    kind = format_of(path)
    if kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(arrow_table(rows), sink := io.BytesIO())
        content = sink.getvalue()
    elif kind == "jsonl":
        content = msgspec.json.Encoder().encode_lines(rows)
    else:
        names = list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.writer(text := io.StringIO(), delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerows([map(_cell, names), *([_cell(row.get(name)) for name in names] for row in rows)])
        content = text.getvalue().encode()
    try:
        write_private(path, content)
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}. The results are safe: run this again.") from None


def _cell(value: object) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    plain = msgspec.to_builtins(value)
    text = "" if plain is None else as_text(plain)
    return f"'{text}" if isinstance(plain, str) and _FORMULA.match(text) else text


def _same(name: str) -> str:
    return name.strip().casefold().replace("_", " ").replace("-", " ")


def _find(column: str, names: Iterable[str]) -> str:
    names = list(names)
    matches = [column] if column in names else [name for name in names if _same(name) == _same(column)]
    if len(matches) > 1:
        raise BadInput(f"{' and '.join(map(repr, matches))} could both be the column. Spell one exactly.")
    if not matches:
        raise BadInput(f"it has no column {column!r}. {suggest(column, names[:50])}")
    return matches[0]


def _read_parquet(path: Path) -> list[JsonObject]:
    import pyarrow.parquet

    try:
        return list(pyarrow.parquet.read_table(path).to_pylist())
    except pyarrow.ArrowException as error:
        raise BadInput(f"it is not a Parquet file ({error}).") from None


def _read_json_lines(text: str) -> list[JsonObject]:
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                rows.append(row := parse_json(line))
                if not isinstance(row, dict):
                    raise ValueError("it is not an object")
        except ValueError as error:
            raise BadInput(f"line {number} must be one JSON object: {error}.") from None
    return rows


def _read_csv(text: str, column: str, quote: bool = True) -> list[JsonObject]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_INPUT_BYTES))
    separator, header_index = _find_header(text, column)
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)
    rows, line = [], 1
    try:
        header = [name.strip() for name in next(islice(reader, header_index, None))]
        if header.count(_find(column, dict.fromkeys(header))) > 1:
            raise BadInput(f"two columns are called {column!r}. Rename one.")
        names = [name if name and name not in header[:n] else f"{name}_{n + 1}" for n, name in enumerate(header)]
        line = reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise BadInput(
                    f"line {line} has {len(cells)} cells and the header has {len(header)}. "
                    f"Put quotes around text that holds {separator!r}."
                )
            if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise BadInput(f"a quote on line {line} runs on over later rows. Close it, or save the file as CSV.")
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                rows.append(dict(zip(names, cells, strict=False)))
            line = reader.line_num + 1
    except csv.Error as error:
        if separator == "\t" and quote:  # many programs write tabs between cells and no quoting at all
            return _read_csv(text, column, quote=False)
        raise BadInput(f"line {line} is not valid CSV: {error}. Check its quotes.") from None
    empty = [names[n] for n, name in enumerate(header) if not name and not any(row.get(names[n]) for row in rows)]
    return [{name: cell for name, cell in row.items() if name not in empty} for row in rows]


def _find_header(text: str, column: str) -> tuple[str, int]:
    """The separator and row under which the column is named among the most others. A title may say the same word."""
    tops = {
        separator: list(
            islice(csv.reader(io.StringIO(text[: 2**16]), delimiter=separator, skipinitialspace=True), HEADER_WITHIN)
        )
        for separator in _SEPARATORS
    }
    rows = [
        (separator, index, [cell.strip() for cell in cells if cell.strip()])
        for separator, top in tops.items()
        for index, cells in enumerate(top)
    ]
    naming = [
        (separator, index, cells)
        for separator, index, cells in rows
        if _same(column) in map(_same, cells)
        # Under a row as wide as itself it is data that happens to hold the word.
        and not any(len([*filter(str.strip, above)]) >= max(len(cells), 2) for above in tops[separator][:index])
    ]
    if not rows:
        raise BadInput("it has no rows.")
    separator, index, _ = max(naming or rows, key=lambda row: (len(row[2]), -row[1]))
    return separator, index
