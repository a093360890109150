"""Run xorfabric's scenarios, and read their results as pandas tables.

>>> result = xorfabric.run("hotspot", sim=True, vary={"coding.drain": ["off", "xor"]})
>>> result.traffic[["coding.drain", "traffic", "latency_ns.p99"]]
"""

from xorfabric._errors import Error, InputError, RunWarning
from xorfabric._result import Result, load
from xorfabric._run import run

__all__ = ["Error", "InputError", "Result", "RunWarning", "load", "run"]
