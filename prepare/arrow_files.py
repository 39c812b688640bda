"""Rows from Parquet and Arrow files, a batch at a time."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from loratrain import InputError
from loratrain.prepare.values import Entry, Number, plain_value

STREAM_START, STREAM_END = b"\xff\xff\xff\xff", b"\xff\xff\xff\xff\0\0\0\0"
MAGIC = (b"PAR1", b"ARROW1", STREAM_START)
# Few, since rows are decoded before their size is known, and a file's own figures hide the size of repeated values.
BATCH_ROWS = 8


def read(file: IO[bytes], part: tuple[int, int], name: object) -> Iterator[Entry]:
    file.seek(0)
    head = file.read(8)
    done = 0
    if head.startswith(b"PAR1"):
        import pyarrow.parquet

        parquet = pyarrow.parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        first, end = (parquet.num_row_groups * index // part[1] for index in (part[0], part[0] + 1))
        done = sum(parquet.metadata.row_group(group).num_rows for group in range(first))
        schema = parquet.schema_arrow
        batches = (
            b for group in range(first, end) for b in parquet.iter_batches(BATCH_ROWS, [group], use_threads=False)
        )
    elif head.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        schema, batches = reader.schema, (reader.get_batch(number) for number in range(reader.num_record_batches))
    else:
        file.seek(max(0, file.seek(0, 2) - len(STREAM_END)))
        if file.read() != STREAM_END:  # Arrow would take a file that is cut between two batches for a whole one
            raise InputError(f"{name} is cut short: it lacks Arrow's end mark. Fetch or save it again.")
        file.seek(0)
        batches = reader = pa.ipc.open_stream(file)
        schema = reader.schema

    twice = [column for column, count in Counter(schema.names).items() if count > 1]
    if twice:
        raise InputError(f"{name}: two columns are named {twice[0]}. Rename one.")
    class_names = _class_names(schema)
    singles = [field.name for field in schema if pa.types.is_float32(field.type)]
    for batch in batches:
        batch.validate(full=True)
        for index, field in enumerate(schema):
            if pa.types.is_timestamp(field.type):  # Python has no nanoseconds
                batch = batch.set_column(
                    index, field.name, batch[index].cast(pa.timestamp("us", field.type.tz), safe=False)
                )
        for start in range(0, len(batch), BATCH_ROWS):
            rows = batch.slice(start, BATCH_ROWS)
            # Widened to a double, 0.1 would read 0.10000000149.
            spellings = {column: rows[column].cast(pa.string()).to_pylist() for column in singles}
            try:
                values = rows.to_pylist()
            except (ValueError, OverflowError) as error:  # such as a date after the year 9999
                where = f"{name}, rows {done + 1} to {done + len(rows)}"
                raise InputError(f"{where}: a value can't be read ({error}). Save its column as text.") from None
            for index, stored in enumerate(values):
                done += 1
                # Arrow gives each nested object the keys of all others in its column, as nulls.
                row = plain_value(stored, drop_nulls=True)
                for column, names in class_names.items():
                    row[column] = names.get(row[column])
                row |= {column: Number(spellings[column][index]) for column in singles if row[column] is not None}
                yield f"row {done}", row


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """The datasets library stores a class as a number, with the names in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {column: kind for column, kind in features.items() if isinstance(kind, dict) and "names" in kind}
        numbered = {field.name for field in schema if pa.types.is_integer(field.type)}
        return {column: dict(enumerate(kind["names"])) for column, kind in labels.items() if column in numbered}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
