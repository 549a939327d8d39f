"""A batch over one column of a file."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from acc_ray.client.batch import Batch
from acc_ray.client.table_files import format_of, read_table, write_table
from acc_ray.config.storage import job_folder
from acc_ray.core.errors import BadInput
from acc_ray.core.values import Json, JsonObject, digest_of, is_blank

ADDED = ("output", "state", "reason", "task_id")


@dataclass(frozen=True)
class FileJob:
    name: str
    rows: list[JsonObject]
    ids: list[str | None]  # None for a row with nothing in the column
    inputs: dict[str, Json]
    target: Path

    @classmethod
    def read(cls, role: str, source: Path, column: str, target: Path, name: str | None) -> "FileJob":
        """A row is known by its content, so adding, removing or sorting rows redoes none of the others."""
        format_of(target)
        if target.resolve() == source.resolve():
            raise BadInput(f"The output would replace {source}. Give --output another name.")
        if not target.parent.is_dir() or target.is_dir():
            raise BadInput(f"{target} cannot be written. Name a file in a folder that exists.")
        rows, column = read_table(source, column)
        ids: list[str | None] = []
        inputs, seen = {}, Counter[str]()
        for row in rows:
            value = msgspec.to_builtins(row.get(column))
            if is_blank(value):
                ids.append(None)
                continue
            seen[digest := digest_of(value)[:16]] += 1
            ids.append(row_id := f"{digest}-{seen[digest]}")
            inputs[row_id] = value
        # A job's folder has another name whenever a file in it has changed.
        place = source.resolve().relative_to(folder) if (folder := job_folder(source)) else source.resolve()
        return cls(name or f"{role}-{digest_of([str(place), column])[:10]}", rows, ids, inputs, target)

    def write(self, batch: Batch) -> None:
        """Each row of the source, with the result beside it."""
        results = {row["id"]: row for row in batch.to_rows()}
        reviewed = any(result["good"] is not None for result in results.values())
        names = (*ADDED, "good", "feedback") if reviewed else ADDED
        taken, prefix = {name for row in self.rows for name in row}, ""
        while any(prefix + name in taken for name in names):
            prefix += "acc_"
        skipped = {"state": "skipped", "reason": "empty_input"}
        found = (results[row_id] if row_id else skipped for row_id in self.ids)
        added = ({prefix + name: result.get(name) for name in names} for result in found)
        write_table(self.target, [row | more for row, more in zip(self.rows, added, strict=True)])
