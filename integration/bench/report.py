"""Parts of a suite, and the tables that they return."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from measure import Series


class Table:
    """A Markdown table with any columns."""

    def __init__(self, *header: str) -> None:
        self.rows = [header, tuple("---" for _ in header)]

    def row(self, *cells: str) -> None:
        self.rows.append(cells)

    def __str__(self) -> str:
        return "\n".join(f"| {' | '.join(row)} |" for row in self.rows)


def figure(value: float) -> str:
    """A number to three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def amount(size: int) -> str:
    """A power of two of bytes, such as `64 KiB`."""
    unit = min(max(size.bit_length() - 1, 0) // 10, 2)
    return f"{size >> 10 * unit} {('B', 'KiB', 'MiB')[unit]}"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def summary(series: Series[float], unit: str) -> str:
    """The median, and how many runs it is taken over."""
    median = series.median()
    counts = [(len(series.values), "runs"), (series.hung, "hung"), (series.failed, "failed")]
    runs = ", ".join(f"{count} {what}" for count, what in counts if count)
    return f"{'none' if median is None else f'{figure(median)} {unit}'} ({runs})"


class Comparison(Table):
    """Medians beside a peer's. A speed-up above 1 means that prun is better."""

    def __init__(self, unit: str, higher_is_better: bool = False) -> None:
        super().__init__("Case", "prun", "Peer", "Peer's result", "Speed-up", "Target")
        self.unit = unit
        self.higher_is_better = higher_is_better

    def compare(
        self,
        case: str,
        ours: Series[float],
        peer: str,
        theirs: Series[float],
        target: float | None = None,
    ) -> None:
        """Add a row. `target` is the least speed-up wanted."""
        mine, other = ours.median(), theirs.median()
        ratio = goal = ""
        if mine and other:
            speed_up = mine / other if self.higher_is_better else other / mine
            ratio = f"{speed_up:.2f}x"
            goal = "" if target is None else verdict(f"{target:.3g}x", speed_up >= target)
        self.row(case, summary(ours, self.unit), peer, summary(theirs, self.unit), ratio, goal)


Measurement = Callable[[], Table | str]

ISOLATED = ("isolated",)


def cluster(nodes: int, *options: str) -> Sequence[str]:
    return ("cluster", *options, str(nodes), "--")


@dataclass
class Part:
    """One benchmark, which gives a table."""

    name: str
    title: str
    method: str
    site: Sequence[str]
    measure: Measurement


def part(title: str, site: Sequence[str] = ISOLATED) -> Callable[[Measurement], Part]:
    """Make a function a part of its suite. Its docstring is printed as the method.

    `site` is `ISOLATED`, `cluster(N)`, or `()` for a part that opens no socket.
    """
    return lambda measure: Part(
        measure.__name__, title, inspect.getdoc(measure) or "", site, measure
    )
