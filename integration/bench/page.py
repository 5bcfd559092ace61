"""What docs/benchmarks.md keeps of a part's table.

Speed-ups go into their suite's plot, and are summed up in one row on the page. A table without
any stands on the page, less its targets. What is generated lies between comments that name its
source.
"""

import re
from pathlib import Path

from plots import Measured, Result, bars, overview, parts_in, results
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


def without_targets(table: str) -> str:
    """The table less a last column of targets, which matter only to whoever runs the benchmark."""
    if not table.partition("\n")[0].endswith("| Target |"):
        return table
    return re.sub(r"[^|\n]*\|$", "", table, flags=re.MULTILINE)


def case(result: Result) -> str:
    return f"{result.label}: {result.figures}" if result.figures else result.label


def summary(suite: str, heading: str, parts: list[Measured]) -> str:
    table = Table("Benchmark", "Speed-up", "prun's worst case", "prun's best case", "Machine")
    for part in parts:
        worst, *others = sorted(part.beside_peers(), key=lambda result: result.ratio)
        best = case(others[-1]) if others else "The same"
        table.row(f"{part.title} (`{part.name}`)", part.span(), case(worst), best, part.processor)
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
        body = f"{without_targets(table)}\n\nFrom `{part.name}`, on {part.processor}.\n"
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
