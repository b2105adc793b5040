"""Prints, as JSON, each table of a results directory as pyarrow and DuckDB read it."""

import json
import sys
from pathlib import Path

import duckdb
import pyarrow.parquet as pq


def describe_table(directory):
    table = pq.read_table(directory)
    assert table.equals(pq.read_table(directory, schema=pq.read_schema(directory / "empty.parquet")))
    files = [pq.read_metadata(path) for path in directory.iterdir()]
    relation = duckdb.read_parquet(f"{directory}/*.parquet")
    assert relation.columns == table.column_names
    assert relation.to_arrow_table().num_rows == table.num_rows
    return {
        "types": dict(zip(relation.columns, map(str, relation.types), strict=True)),
        "rows": table.to_pylist(),
        "metadata": [{key.decode(): value.decode() for key, value in file.metadata.items()} for file in files],
        "compression": sorted({file.row_group(0).column(0).compression for file in files if file.num_rows}),
    }


directories = [path.parent for path in Path(sys.argv[1]).glob("*/empty.parquet")]
print(json.dumps({directory.name: describe_table(directory) for directory in directories}, default=str))
