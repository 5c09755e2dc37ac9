"""Reads records from a parquet file, a few megabytes at a time."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from skyrl_gym.error import DataError
from skyrl_gym.records.names import Records

FORMAT_KEY, FORMAT_VERSION = b"skyrl_gym.format_version", b"1"  # in the metadata of the files that we write

_BATCH_BYTES = 2**23


def parquet_records(path: Path, name: str) -> Records:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            version = (file.schema_arrow.metadata or {}).get(FORMAT_KEY, FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise DataError(f"{name} has format version {version.decode(errors='replace')}; update skyrl-gym")
            size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
            batch_size = max(1, min(4096, _BATCH_BYTES * file.metadata.num_rows // max(size, 1)))
            number = 0
            for batch in file.iter_batches(batch_size, use_threads=False):
                for record in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield f"{name}, row {number}", record
    except (pa.ArrowException, KeyError) as error:
        raise DataError(f"{name} cannot be read as parquet: {error}") from None
