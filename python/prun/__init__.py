"""Starts parallel jobs, and runs their collectives.

outcome = prun.run(["./app", "input.dat"], n=8, hosts="a:4,b:4")   # in a launching script
prun.world().allreduce(array)                                      # in each rank
"""

import importlib

from prun._errors import CollectiveError, Error, JobError, StartError
from prun._native import Collectives, Request, Team, __version__, join, leave, world

# A rank should not pay for importing what only a launching script uses, `typing` included.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from prun._executor import Executor
    from prun._job import PIPE, Job, run, run_async
    from prun._options import Program
    from prun._outcome import Outcome, RankResult, Usage
    from prun._output import Output
    from prun._pool import Pool
else:
    _MODULES = {
        "Executor": "_executor",
        "PIPE": "_job",
        "Job": "_job",
        "run": "_job",
        "run_async": "_job",
        "Program": "_options",
        "Outcome": "_outcome",
        "RankResult": "_outcome",
        "Usage": "_outcome",
        "Output": "_output",
        "Pool": "_pool",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'prun' has no attribute {name!r}")
        return getattr(importlib.import_module(f"prun.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]


__all__ = [
    "PIPE",
    "CollectiveError",
    "Collectives",
    "Error",
    "Executor",
    "Job",
    "JobError",
    "Outcome",
    "Output",
    "Pool",
    "Program",
    "RankResult",
    "Request",
    "StartError",
    "Team",
    "Usage",
    "__version__",
    "join",
    "leave",
    "run",
    "run_async",
    "world",
]
