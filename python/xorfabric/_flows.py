"""Reads the file in which a run has recorded each of its flows."""

import hashlib
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd

from xorfabric._errors import InputError

COLUMNS = {
    "traffic": "str",
    "from": "str",
    "to": "str",
    "class": "int64",
    "bytes": "int64",
    "start_ns": "int64",
    "completion_ns": "float64",
    "ideal_ns": "float64",
    "slowdown": "float64",
}
_LONGEST_LABEL = 160


def read(folder: Path, run: Mapping[str, Any]) -> pd.DataFrame:
    """Return the flows of `run`, whose result is in `folder`."""
    names = [name for name, traffic in run["traffic"].items() if traffic.get("flows")]
    if not names:
        return pd.DataFrame(columns=list(COLUMNS)).astype(COLUMNS).assign(warmup=False)
    path = folder / _file_name(run["varied"])
    try:
        flows = pd.read_csv(
            path,
            usecols=list(COLUMNS),
            dtype=COLUMNS,
            keep_default_na=False,
            na_values=[""],
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}: cannot read the run's flows: {error}\n"
            "help: keep a result's files together, or run it again with --force"
        ) from error
    # The file puts an apostrophe before a name that a spreadsheet would run as a formula.
    guarded = {f"'{name}": name for name in names if f"'{name}" not in names}
    flows["traffic"] = flows["traffic"].replace(guarded)
    flows["warmup"] = flows["start_ns"] < pd.Timedelta(run["scenario"]["warmup"]).value
    return flows


def _file_name(varied: Mapping[str, object]) -> str:
    """Return the name that the command gives to the flows of the run with these values."""
    text = ",".join(
        f"{key}={value if isinstance(value, str) else _json(value)}"
        for key, value in varied.items()
    )
    label = re.sub(r"[^A-Za-z0-9=,._-]", "_", text)[:_LONGEST_LABEL]
    if label != text:
        label += "-" + hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"result.{label}.flows.csv" if label else "result.flows.csv"


def _json(value: object) -> str:
    """Return `value` as the command writes JSON, which differs from Python's for small numbers."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_json(key)}:{_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_json, value)) + "]"
    if isinstance(value, float) and 1e-5 <= abs(value) < 1e-4:
        return f"{Decimal(repr(value)):f}"
    if isinstance(value, float):
        return repr(value).replace("e-0", "e-")
    return json.dumps(value, ensure_ascii=False)
