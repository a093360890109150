"""Writes Python values as the arguments of `--set` and `--vary`."""

import json
import os
from collections.abc import Iterable, Mapping

from xorfabric._errors import InputError


def set_argument(key: str, value: object) -> str:
    """Return the argument that sets `key` to `value`."""
    return f"--set={key}={_toml(key, value)}"


def vary_argument(key: str, values: Iterable[object]) -> str:
    """Return the argument that varies `key`. A string is written as on the command line."""
    if isinstance(values, str):
        return f"--vary={key}={values}"
    if isinstance(values, Mapping) or not isinstance(values, Iterable):
        raise InputError(f"vary: {key} has no list of values; give [{values!r}], or use `set`")
    return f"--vary={key}={','.join(_toml(key, value) for value in values)}"


def _toml(key: str, value: object) -> str:
    # NumPy's arrays and scalars, and pandas' series, turn themselves into plain values.
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if isinstance(value, str):
        # TOML's strings are JSON's, except that DEL must be escaped.
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, Mapping):
        pairs = (f"{_toml(key, str(name))}={_toml(key, item)}" for name, item in value.items())
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list | tuple | range):
        return f"[{','.join(_toml(key, item) for item in value)}]"
    raise InputError(
        f"{key}: a scenario cannot hold {value!r}; "
        "give a string, a number, a bool, a path, a list or a dict"
    )
