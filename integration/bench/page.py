"""What docs/benchmarks.md keeps of a part's table.

Speed-ups go into their suite's plot, and are summed up in one row on the page. A table without
any stands on the page as it is. What is generated lies between comments that name its source.
"""

import re
from pathlib import Path

from plots import Measured, bars, overview, parts_in, results
from report import Table

FOLDER = "plots"
SUITE = re.compile(r"^## (.*)\n(?:(?!## ).*\n)*?<!-- (\w+) -->$", re.MULTILINE)


def rewritten(text: str, name: str, heading: str, body: str) -> str:
    """The page with one block replaced, or else added at the end of its suite's section."""
    begin, end = f"<!-- {name} -->\n", f"<!-- end {name} -->\n"
    block = begin + body + end
    if begin in text and end in text:
        return text[: text.index(begin)] + block + text[text.index(end) + len(end) :]
    section = f"\n## {heading}\n"
    if section not in text:
        text += section
    following = text.find("\n## ", text.index(section) + 1)
    at = len(text) if following < 0 else following
    return f"{text[:at]}\n{block}{text[at:]}"


def summary(suite: str, heading: str, parts: list[Measured]) -> str:
    table = Table("Benchmark", "Part", "Speed-up", "Targets met", "Machine")
    for part in parts:
        missed = [result.missed for result in part.results if result.target]
        met = f"{missed.count(False)} of {len(missed)}" if missed else ""
        table.row(part.title, f"`{part.name}`", part.span(), met, part.processor)
    return f"{table}\n\n![{heading}: each case]({FOLDER}/{suite}.svg)\n"


def plot_of(page: Path, suite: str) -> Path:
    return page.with_name(FOLDER) / f"{suite}.svg"


def record(page: Path, heading: str, part: Measured, table: str) -> None:
    """Put a part's new table in place of its last. `part` has no results yet."""
    suite, text = part.name.split(".")[0], page.read_text()
    part.results = list(results(table + "\n"))
    if part.beside_peers():
        plot = plot_of(page, suite)
        known = {it.name: it for it in parts_in(plot.read_text())} if plot.exists() else {}
        plot.write_text(bars(list((known | {part.name: part}).values())))
        text = rewritten(text, suite, heading, "")
    else:
        body = f"{table}\n\nFrom `{part.name}`, on {part.processor}.\n"
        text = rewritten(text, part.name, heading, body)
    page.write_text(text)
    redraw(page)


def redraw(page: Path) -> None:
    """Draw every plot again from its data, and sum each up on the page."""
    text, suites = page.read_text(), []
    for heading, suite in SUITE.findall(text):
        parts = parts_in(plot_of(page, suite).read_text())
        plot_of(page, suite).write_text(bars(parts))
        text = rewritten(text, suite, heading, summary(suite, heading, parts))
        suites.append((heading, parts))
    if suites:
        plot_of(page, "overview").write_text(overview(suites))
    page.write_text(text)
