"""Reads a saved result into pandas tables."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from xorfabric import _flows
from xorfabric._errors import InputError, RunWarning

_FORMAT = 1
_RUN_PARTS = ("mode", "engine", "fidelity", "fairness", "fabric")
_SERIES_NAMES = ("traffic", "flow", "from", "to")

_Json = Mapping[str, Any]


class Result:
    """The runs of one command, as tables.

    Every table starts with the columns `run`, which counts from 1, and one column for each varied
    key. A nested field has a dotted name, such as `latency_ns.p99`. A null figure is missing (NaN).

    Attributes:
        json: The whole of `result.json`.
    """

    def __init__(self, document: dict[str, Any], path: Path) -> None:
        self.json = document
        self._path = path
        self._written = path.stat().st_mtime_ns

    def __repr__(self) -> str:
        return f"<xorfabric.Result of {len(self.json['runs'])} run(s)>"

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run, with its `fidelity` and the counts of its `fabric`."""
        return self._table(lambda run: _frame([{part: run[part] for part in _RUN_PARTS}]))

    @cached_property
    def traffic(self) -> pd.DataFrame:
        """A row for each run and traffic. `faithful` is the verdict on the row's run."""
        return self._table(
            lambda run: _frame(
                {"traffic": name, "faithful": run["fidelity"]["faithful"], **figures}
                for name, figures in run["traffic"].items()
            )
        )

    @cached_property
    def flows(self) -> pd.DataFrame:
        """A row for each flow. The result's percentiles leave out those with `warmup` set."""
        if not self._path.exists() or self._path.stat().st_mtime_ns != self._written:
            raise InputError(f"{self._path} has changed since it was loaded\nhelp: load it again")
        return self._table(lambda run: _flows.read(self._path.parent, run))

    @cached_property
    def links(self) -> pd.DataFrame:
        """A row for each run and each direction of a link."""
        return self._table(lambda run: _frame(run["links"]))

    @cached_property
    def timeline(self) -> pd.DataFrame:
        """A row for each run, time series and interval.

        `series` is "fabric", "traffic", "link" or "flow". `time_ns` is the interval's start.
        """
        table = self._table(lambda run: _concat(_series(run["timeline"])))
        return table.assign(**{name: float("nan") for name in _SERIES_NAMES if name not in table})

    def _table(self, rows_of: Callable[[_Json], pd.DataFrame]) -> pd.DataFrame:
        """Return the rows of all runs, behind the columns that say which run each is from."""
        frames = [rows_of(run) for run in self.json["runs"]]
        table = _concat(frames)

        varied = pd.DataFrame(
            {key: _hashable(value) for key, value in run["varied"].items()}
            for run in self.json["runs"]
        )
        varied = varied.rename(columns=lambda key: f"varied.{key}" if key in table else key)
        varied.insert(0, "run", range(1, len(frames) + 1))
        of_each_row = varied.index.repeat([len(frame) for frame in frames])
        return varied.loc[of_each_row].reset_index(drop=True).join(table)


def load(folder: str | os.PathLike[str]) -> Result:
    """Return the result that `--out` has saved in `folder`, which may also be a result's file.

    Raises:
        InputError: There is no result, or it is damaged or of a later format.
    """
    path = Path(folder)
    if path.is_dir():
        path /= "result.json"
    remedy = "help: give the folder that `xorfabric run --out` has written"
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}\n{remedy}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: this is not JSON: {error}\n{remedy}") from error
    try:
        if document["format"] != _FORMAT:
            raise InputError(
                f"{path}: this module reads format {_FORMAT}, and the result has format "
                f"{document['format']}\nhelp: install a later xorfabric"
            )
        verdicts = [run["fidelity"] for run in document["runs"]]
        reasons = [None if one["faithful"] else "; ".join(one["reasons"]) for one in verdicts]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: this is no result of xorfabric\n{remedy}") from error
    for number, reason in enumerate(reasons, start=1):
        if reason is not None:
            warnings.warn(f"run {number} was not faithful: {reason}", RunWarning, stacklevel=2)
    return Result(document, path.absolute())


def _flatten(fields: _Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value in `fields` with its dotted name."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, float("nan") if value is None else value


def _frame(rows: Iterable[_Json]) -> pd.DataFrame:
    return pd.DataFrame([dict(_flatten(row)) for row in rows])


def _concat(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Return the rows of all `frames`. If none has a row, the table has the first one's columns."""
    listed = list(frames)
    filled = [frame for frame in listed if len(frame)] or listed[:1] or [pd.DataFrame()]
    table = pd.concat(filled, ignore_index=True)
    # A group of fields that is null in some rows has left an empty column under its own name.
    groups = {name.rsplit(".", depth)[0] for name in table.columns for depth in _depths(name)}
    return table.drop(columns=[name for name in table.columns if name in groups])


def _depths(name: str) -> range:
    return range(1, name.count(".") + 1)


def _series(timeline: _Json | None) -> Iterator[pd.DataFrame]:
    """Yield the rows of each time series of a run."""
    yield pd.DataFrame(columns=["time_ns", "series"])
    if timeline is None:
        return
    whole = {name: timeline[name] for name in ("peak_queue_bytes", "paused_links")}
    kinds = {
        "fabric": [whole],
        "traffic": [{"traffic": one["name"], **one} for one in timeline["traffic"]],
        "link": timeline["links"],
        "flow": timeline.get("flows", []),
    }
    for kind, entries in kinds.items():
        for entry in entries:
            figures = pd.DataFrame({k: v for k, v in entry.items() if isinstance(v, list)})
            names = {name: entry[name] for name in _SERIES_NAMES if entry.get(name) is not None}
            times = timeline.get("start_ns", 0) + figures.index * timeline["interval_ns"]
            yield pd.DataFrame({"time_ns": times, "series": kind, **names}).join(figures)


def _hashable(value: object) -> object:
    """Return a varied value in a form by which pandas can group: a tuple, or a table's JSON."""
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value
