"""Forwarding the ranks' output."""

import shlex
import tempfile
from pathlib import Path

from measure import built, interleave, launcher, timed
from report import Comparison, Table, part

MEGABYTES = 20


@part("Output")
def lines() -> Table:
    """The wall time in which two ranks each copy 20 MB of 80-byte lines to the launcher's stdout,
    which is /dev/null. Tags are `-l` for prun and hydra, and `--tag-output` for PRRTE."""
    table = Comparison("ms")
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "lines")
        text.write_bytes((b"x" * 79 + b"\n") * (MEGABYTES * 1_000_000 // 80))

        def job(*start: str) -> list[str]:
            command = shlex.join([*start, "-n", "2", "cat", str(text)])
            return ["sh", "-c", f"exec {command} > /dev/null"]

        for case, tag, prrte_tag in [("Plain", [], []), ("Tagged", ["-l"], ["--tag-output"])]:
            results = interleave(
                {
                    "prun": timed(job(built("prun"), *tag)),
                    "hydra": timed(job(launcher("mpich5"), *tag), limit=4),
                    "PRRTE": timed(job(launcher("ompi5"), *prrte_tag), limit=4),
                },
                rounds=3,
            )
            for peer in ("hydra", "PRRTE"):
                table.compare(case, results["prun"], peer, results[peer])
    return table
