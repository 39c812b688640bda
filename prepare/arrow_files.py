"""Rows from Parquet and Arrow files, a batch at a time."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from loratrain import InputError
from loratrain.prepare.values import Entry, Number, Row, plain_value

STREAM_START = b"\xff\xff\xff\xff"
STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"
MAGIC = (b"PAR1", b"ARROW1", STREAM_START)
# Few, since rows are decoded before their size is known, and a file's own figures hide the size of repeated values.
BATCH_ROWS = 8


def read(file: IO[bytes], part: tuple[int, int], name: object) -> Iterator[Entry]:
    file.seek(0)
    head = file.read(8)
    rows_before = 0
    if head.startswith(b"PAR1"):
        schema, batches, rows_before = _open_parquet(file, part)
    elif head.startswith(b"ARROW1"):
        schema, batches = _open_arrow_file(file)
    else:
        schema, batches = _open_arrow_stream(file, name)
    yield from entries(schema, batches, name, rows_before)


def entries(schema: pa.Schema, batches: Iterator[pa.RecordBatch], name: object, rows_before: int) -> Iterator[Entry]:
    twice = [column for column, count in Counter(schema.names).items() if count > 1]
    if twice:
        raise InputError(f"{name}: two columns are named {twice[0]}. Rename one.")
    class_names = _class_names(schema)
    float32_columns = [field.name for field in schema if pa.types.is_float32(field.type)]
    for batch in _small_batches(batches, schema):
        try:
            values = batch.to_pylist()
        except (ValueError, OverflowError) as error:  # such as a date after the year 9999
            where = f"{name}, rows {rows_before + 1} to {rows_before + len(batch)}"
            raise InputError(f"{where}: a value can't be read ({error}). Save its column as text.") from None
        # Widened to a double, 0.1 would read 0.10000000149.
        spellings = {column: batch[column].cast(pa.string()).to_pylist() for column in float32_columns}
        for index, stored in enumerate(values):
            # Arrow gives each nested object the keys of all others in its column, as nulls.
            row: Row = plain_value(stored, drop_nulls=True)
            for column, names in class_names.items():
                row[column] = names.get(row[column])
            for column in float32_columns:
                if row[column] is not None:
                    row[column] = Number(spellings[column][index])
            yield f"row {rows_before + index + 1}", row
        rows_before += len(batch)


def _open_parquet(file: IO[bytes], part: tuple[int, int]) -> tuple[pa.Schema, Iterator[pa.RecordBatch], int]:
    """The schema, the batches of this part's row groups, and the number of rows before them."""
    import pyarrow.parquet

    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    index, parts = part
    first = parquet.num_row_groups * index // parts
    end = parquet.num_row_groups * (index + 1) // parts

    def batches() -> Iterator[pa.RecordBatch]:
        for group in range(first, end):
            yield from parquet.iter_batches(BATCH_ROWS, [group], use_threads=False)

    rows_before = sum(parquet.metadata.row_group(group).num_rows for group in range(first))
    return parquet.schema_arrow, batches(), rows_before


def _open_arrow_file(file: IO[bytes]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    reader = pa.ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _open_arrow_stream(file: IO[bytes], name: object) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - len(STREAM_END)))
    if file.read() != STREAM_END:  # Arrow would take a file that is cut between two batches for a whole one
        raise InputError(f"{name} is cut short: it lacks Arrow's end mark. Fetch or save it again.")
    file.seek(0)
    reader = pa.ipc.open_stream(file)
    return reader.schema, reader


def _small_batches(batches: Iterator[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Checked for damage, and with times in microseconds, since Python has no nanoseconds."""
    for batch in batches:
        batch.validate(full=True)
        for index, field in enumerate(schema):
            if pa.types.is_timestamp(field.type):
                times = batch[index].cast(pa.timestamp("us", field.type.tz), safe=False)
                batch = batch.set_column(index, field.name, times)
        for start in range(0, len(batch), BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """The datasets library stores a class as a number, with the names in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {column: kind for column, kind in features.items() if isinstance(kind, dict) and "names" in kind}
        numbered = {field.name for field in schema if pa.types.is_integer(field.type)}
        return {column: dict(enumerate(kind["names"])) for column, kind in labels.items() if column in numbered}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
