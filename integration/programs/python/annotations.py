"""What a type checker must make of the package. mypy also reports an ignore that is not needed."""

import array
from concurrent.futures import Future
from pathlib import Path
from typing import assert_type

import prun

team, data = prun.world(), array.array("d", [1])
assert_type(team.nonblocking.allreduce(data, op="max"), prun.Request)
assert_type(team.split(1), prun.Team)
assert_type(team.split(None), prun.Team | None)
team.allreduce([1.0])  # type: ignore[arg-type]
team.allreduce(data, op="add")  # type: ignore[arg-type]

outcome = prun.run([Path("app"), "-x", 1], n=2, hosts=["a", "b"], env={"A": "1", "B": None})
assert_type(outcome.ranks[0].stdout, str)
prun.run("app", n=object())  # type: ignore[arg-type]
prun.launch("app")  # type: ignore[attr-defined]

with prun.Executor(n=2) as executor:
    assert_type(executor.submit(ord, "a"), Future[int])
    assert_type(executor.submit_all(ord, "a"), Future[list[int]])
    executor.submit(ord, 1)  # type: ignore[arg-type]
