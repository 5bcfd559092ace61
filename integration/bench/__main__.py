"""Measures prun beside its peers, prints the tables, and updates docs/benchmarks.md."""

import argparse
import importlib
import os
import pkgutil
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import suites
from measure import CHECKOUT, SCRIPTS, BenchError, settings
from page import record, redraw
from plots import Measured
from report import Part

PAGE = CHECKOUT / "docs" / "benchmarks.md"
# Far above any part's need, so that one which hangs costs only its own table.
PART_SECONDS = 600


def catalogue() -> dict[str, tuple[str, Part]]:
    """Every part, with its suite's heading, by `suite.part`."""
    found = {}
    for suite in pkgutil.iter_modules(suites.__path__):
        module = importlib.import_module(f"suites.{suite.name}")
        heading = (module.__doc__ or suite.name).splitlines()[0].rstrip(".")
        for value in vars(module).values():
            if isinstance(value, Part):
                found[f"{suite.name}.{value.name}"] = (heading, value)
    return found


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = re.sub(r"\((R|TM)\)", "", model[1]) if model else platform.machine()
    return f"{len(os.sched_getaffinity(0))} CPUs, {processor}"


def measure_in_site(name: str, part: Part) -> str | None:
    """Start this program again in the part's site, and return the table that it writes."""
    site = [str(SCRIPTS / part.site[0]), *part.site[1:]] if part.site else []
    rounds = ["--rounds", str(settings.rounds)] if settings.rounds else []
    # A part without a site may compile, and nobody can tell how long further rounds take.
    limit = PART_SECONDS if site and not rounds else None
    with tempfile.TemporaryDirectory(prefix="b", ignore_cleanup_errors=True) as scratch:
        result = Path(scratch, "result.md")
        again = [sys.executable, str(Path(__file__).resolve().parent), name, *rounds]
        again += ["--profile", str(settings.profile), "--result", str(result)]
        env = {**os.environ, "TMPDIR": scratch}
        try:
            # A site dies with the script that made it.
            done = subprocess.run([*site, *again], cwd=scratch, env=env, timeout=limit)
        except subprocess.TimeoutExpired:
            print(f"bench: {name} still ran after {limit} s", file=sys.stderr)
            return None
        return result.read_text() if done.returncode == 0 else None


def main() -> int:
    parts = catalogue()
    parser = argparse.ArgumentParser(
        prog="bench", description=__doc__, epilog=f"Parts: {', '.join(parts)}"
    )
    parser.add_argument("names", nargs="*", metavar="SUITE[.PART]", help="default: all")
    parser.add_argument("--rounds", type=int, help="in place of each part's own number")
    parser.add_argument("--no-write", action="store_true", help="only print the tables")
    parser.add_argument("--redraw", type=Path, metavar="PAGE", help="only draw its plots again")
    parser.add_argument("--profile", type=Path, default=settings.profile, help="cargo's output")
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    settings.profile, settings.rounds = arguments.profile.resolve(), arguments.rounds

    if arguments.redraw:
        redraw(arguments.redraw)
        return 0
    if arguments.result:
        try:
            arguments.result.write_text(str(parts[arguments.names[0]][1].measure()))
        except BenchError as error:
            print(f"bench: {error}", file=sys.stderr)
            return 1
        return 0

    chosen = [] if arguments.names else list(parts)
    for wanted in arguments.names:
        matching = [name for name in parts if wanted in (name, name.split(".")[0])]
        if not matching:
            parser.error(f"no suite or part {wanted}; there are {', '.join(parts)}")
        chosen += matching

    failed = []
    for name in chosen:
        heading, part = parts[name]
        print(f"\n{name}: {part.title}\n\n{part.method}\n", flush=True)
        begun = time.monotonic()
        table = measure_in_site(name, part)
        print(f"{name} took {time.monotonic() - begun:.0f} s", flush=True)
        if table is None:
            failed.append(name)
            continue
        print(table, flush=True)
        if not arguments.no_write:
            record(PAGE, heading, Measured(name, part.title, hardware(), []), table)
    if failed:
        again = f"make bench SUITE='{' '.join(failed)}'"
        print(f"bench: some figures are as they were; try those with {again}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
