"""Batch screening, and access to its results."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from . import _native
from ._detection import Count, PathLike, format_count


class DataFrame(Protocol):
    """A pandas or polars data frame."""

    @property
    def columns(self) -> Iterable[Any]: ...

    def __getitem__(self, column: Any, /) -> Any: ...


@dataclass(frozen=True)
class RunSummary:
    """The number of entries with each outcome in one run, and the number of antibodies found in them."""

    ok_count: int
    failed_count: int
    skipped_count: int
    unchanged_count: int
    positive_count: int
    fv_count: int
    vhh_count: int
    custom_count: int


class Results(Mapping[str, _native.Table]):
    """The tables of a results directory, by name or as attributes. Each access reads the current rows."""

    def __init__(self, directory: PathLike) -> None:
        self._directory = Path(directory).expanduser().absolute()
        self._names = _native.list_table_names(self._directory)

    def __getitem__(self, name: str) -> _native.Table:
        if name not in self._names:
            raise KeyError(f"there is no table {name!r}, expected one of {self._names}")
        return _native.read_table(self._directory, name)

    def __getattr__(self, name: str) -> _native.Table:
        if name.startswith("_") or name not in self._names:
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._names]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<Results in {self._directory}: {', '.join(self._names)}>"


def open_results(directory: PathLike) -> Results:
    """Open the output directory of a run or a sweep."""
    return Results(directory)


def run(
    inputs: PathLike | Iterable[PathLike] | DataFrame,
    output_directory: PathLike = "results",
    *,
    model: PathLike | None = None,
    count: Count | None = None,
    threshold: float | None = None,
    rescreen: bool = False,
    device: str = "auto",
    thread_count: int | None = None,
    memory_bytes: int | None = None,
    cache_directory: PathLike | None = None,
    emdb_url: str | None = None,
    progress: bool = True,
) -> RunSummary:
    """Screen `inputs` like `crai-batch run`: paths, URLs and EMDB ids, or a data frame with a manifest's columns.

    Ctrl-C stores the finished entries and raises KeyboardInterrupt. The same call resumes.
    """
    # Imported here, so that the command line starts without it.
    from tqdm.auto import tqdm

    options = {
        "model": model,
        "count": format_count(count),
        "threshold": threshold,
        "rescreen": rescreen,
        "device": device,
        "thread_count": thread_count,
        "memory_bytes": memory_bytes,
        "cache_directory": cache_directory,
        "emdb_url": emdb_url,
    }
    arguments = _convert_inputs(inputs)
    with tqdm(total=0, unit="map", disable=not progress) as bar:

        def update_progress(added_count: int, finished_count: int) -> None:
            bar.total += added_count
            bar.update(finished_count)

        return RunSummary(**_native.run_pipeline(arguments, output_directory, options, update_progress))


def _convert_inputs(inputs: Any) -> list[str] | tuple[list[str], list[tuple[str, ...]]]:
    """Return command-line arguments, or the column names and rows of a data frame as text."""
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)]
    if not hasattr(inputs, "columns"):
        return [os.fspath(path) for path in inputs]
    columns = [[_format_cell(value) for value in inputs[name].to_list()] for name in inputs.columns]
    return [str(name) for name in inputs.columns], list(zip(*columns, strict=True))


def _format_cell(value: object) -> str:
    """Format a cell as a manifest holds it. pandas stores an integer column with missing values as floats."""
    if value is None or repr(value) in ("nan", "<NA>", "NaT"):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
