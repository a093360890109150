"""Finds and runs the `xorfabric` command, and turns its log into warnings and exceptions."""

import json
import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from importlib import metadata

from xorfabric._errors import Error, InputError

_BAD_INPUT = 2
_LOG = logging.getLogger("xorfabric")


def find_program() -> str:
    """Return the command that was installed with this module, or else the one on PATH."""
    for distribution in metadata.distributions(name="xorfabric"):
        for file in distribution.files or []:
            if file.parts[-2:] == ("bin", "xorfabric") and (path := shutil.which(file.locate())):
                return os.path.normpath(path)
    if path := shutil.which("xorfabric"):
        return path
    raise Error("the xorfabric command is not installed; put it on PATH, or pass `program`")


def execute(program: str | os.PathLike[str], arguments: Sequence[str]) -> list[str]:
    """Run the command to its end, and return its warnings. Raise its error if it fails."""
    try:
        process = subprocess.Popen(
            [program, "--log-format=json", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise Error(f"cannot run {program}: {error.strerror}") from error
    warnings: list[str] = []
    errors: list[str] = []
    with process:
        try:
            for line in process.stderr or []:
                level, text = _read_log_line(line)
                if level == "ERROR":
                    errors.append(text)
                elif level == "WARN":
                    warnings.append(text)
                else:
                    _LOG.info("%s", text)
        except BaseException:
            # SIGTERM lets the command save the runs that are done, and remove its fabric.
            process.terminate()
            process.communicate()
            raise
    if process.returncode != 0:
        message = "\n".join(errors).strip() or f"{program} ended with code {process.returncode}"
        raise (InputError if process.returncode == _BAD_INPUT else Error)(message)
    return warnings


def _read_log_line(line: str) -> tuple[str, str]:
    """Return the level and the text of a line on standard error."""
    try:
        entry = json.loads(line)
        remedy = f"\nhelp: {entry['remedy']}" if entry.get("remedy") else ""
        return entry["level"], entry["message"] + remedy
    except (ValueError, KeyError, AttributeError):
        # A wrong flag is reported before the log is set up.
        return "ERROR", line.rstrip()
