"""Runs scenarios and sweeps."""

import os
import warnings
from collections.abc import Iterable, Mapping
from tempfile import TemporaryDirectory

from xorfabric._command import execute, find_program
from xorfabric._errors import RunWarning
from xorfabric._result import Result, load
from xorfabric._values import set_argument, vary_argument


def run(
    scenario: str | os.PathLike[str],
    *,
    sim: bool = False,
    set: Mapping[str, object] | None = None,
    vary: Mapping[str, Iterable[object]] | None = None,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
    jobs: int | None = None,
    strict: bool = False,
    flags: Iterable[str] = (),
    program: str | os.PathLike[str] | None = None,
) -> Result:
    """Run a scenario or a sweep, as `xorfabric run` does, and return its result.

    Args:
        scenario: A scenario file, or the name of a built-in one.
        sim: Whether to run in virtual time.
        set: Values that replace the scenario's, by dotted key.
        vary: The values of each varied key. Every combination is run. A string in place of a list
            is read as on the command line, so it can be a range: "0.1..0.9:0.1".
        out: The folder that keeps the result and its report. A sweep resumes from there.
        force: Whether to replace another result in `out`.
        jobs: The most simulations that run at once. The default is one for each core.
        strict: Whether a run that was not faithful raises an `Error` in place of a warning.
        flags: Further flags of `xorfabric run`, such as "--slurm".
        program: A build of your own to run in place of the installed command.

    Raises:
        InputError: The scenario or a setting is wrong.
        Error: A run has failed.
    """
    switches = {"--sim": sim, "--force": force, "--strict": strict}
    arguments = ["run", *(flag for flag, is_on in switches.items() if is_on), *flags]
    arguments += [set_argument(key, value) for key, value in (set or {}).items()]
    arguments += [vary_argument(key, values) for key, values in (vary or {}).items()]
    if jobs is not None:
        arguments.append(f"--jobs={jobs}")
    with TemporaryDirectory(prefix="xorfabric-") as scratch:
        folder = scratch if out is None else os.fspath(out)
        arguments += [f"--out={folder}", "--", os.fspath(scenario)]
        for message in dict.fromkeys(execute(program or find_program(), arguments)):
            warnings.warn(message, RunWarning, stacklevel=2)
        result = load(folder)
        # The flows are otherwise read on first use, when the folder may have changed.
        _ = result.flows
        return result
