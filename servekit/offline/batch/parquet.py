"""Parquet output. A Parquet file can't be added to, so a job writes its usual JSON Lines beside it,
resumes from those, and converts them at its end."""

import importlib.util
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from servekit.common.errors import UserError
from servekit.common.files import put_in_place, writing
from servekit.offline.batch.output import Origin
from servekit.runtime.types import Json
from servekit.tasks.base import Task

_ROWS_A_GROUP = 4096


def journal_for(out: Path) -> Path:
    if not importlib.util.find_spec("pyarrow"):
        raise UserError("Parquet output needs pyarrow. Run `pip install pyarrow` first.")
    journal = out.with_name(f"{out.name}.jsonl")
    if out.exists() and not journal.exists():
        raise UserError(f"{out} has no {journal.name} to resume from. Give another --out.")
    return journal


def convert(journal: Path, out: Path, origin: Origin, task: Task) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    result = ("embedding", pa.list_(pa.float32())) if task.has_vectors else ("result", pa.string())
    columns = [("source", pa.string()), result, ("error", pa.string())]
    schema = pa.schema(columns, {"servekit": origin.model_dump_json()})
    new, rows = out.with_name(f".{out.name}.new"), _rows(journal, task)
    with writing(out), pq.ParquetWriter(new, schema) as writer:
        while group := list(islice(rows, _ROWS_A_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, schema))
    put_in_place(new, out)


def _rows(journal: Path, task: Task) -> Iterator[Json]:
    with journal.open("rb") as lines:
        for fields in (json.loads(line) for line in lines if line.strip()):
            # A file's name may not be UTF-8, which Parquet's text must be.
            row = {"source": fields["source"].encode(errors="backslashreplace").decode()}
            if "error" in fields:
                yield row | {"error": json.dumps(fields["error"])}
            elif task.has_vectors:
                yield row | {"embedding": task.vector(fields["result"])}
            else:
                yield row | {"result": json.dumps(fields["result"])}
