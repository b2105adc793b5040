"""Runs a page's SQL in DuckDB from a directory, and prints, as JSON, the rows of each query by its heading."""

import json
import os
import re
import sys
from pathlib import Path

import duckdb

page = Path(sys.argv[1]).read_text(encoding="utf-8")
os.chdir(sys.argv[2])
results = {}
for section in page.split("\n## ")[1:]:
    (query,) = re.findall(r"```sql\n(.*?)```", section, re.DOTALL)
    rows = duckdb.sql(query).fetchall()
    results[section.splitlines()[0]] = [
        " ".join(f"{cell:g}" if isinstance(cell, float) else str(cell) for cell in row) for row in rows
    ]
assert len(results) == page.count("```sql")
print(json.dumps(results))
