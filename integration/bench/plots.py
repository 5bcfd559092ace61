"""The plots of docs/benchmarks.md.

Every cell of a table such as `1.25x` is a speed-up. The scale is logarithmic, so that a loss by
some factor is as long as a win by that factor. A suite's plot also holds its figures as data, so
that one part can be measured again while the others stay.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from xml.sax.saxutils import escape, unescape

# Middle tones, which can be read on white and on black, and told apart by the colour-blind.
INK, WIN, LOSS = "#777f89", "#2f81e0", "#e0620d"
WIDTH, LABELS, REMARKS, ROW = 880, 340, 610, 17
RATIO = re.compile(r"\**([\d.]+)x\**")


@dataclass
class Result:
    label: str
    ratio: float
    target: float | None
    missed: bool
    # The two measurements, such as `40.9 ms vs 1,564 ms`, if the table has them.
    figures: str

    @property
    def colour(self) -> str:
        return LOSS if self.ratio < 1 else WIN

    @property
    def is_floor(self) -> bool:
        """Whether it compares with a program that does only part of a launcher's work."""
        return "vs bare " in self.label


@dataclass
class Measured:
    """The speed-ups of one part, and the processor on which they were measured."""

    name: str
    title: str
    processor: str
    results: list[Result]

    def beside_peers(self) -> list[Result]:
        return [result for result in self.results if not result.is_floor]

    def span(self) -> str:
        ratios = [result.ratio for result in self.beside_peers()]
        low, high = times(min(ratios)), times(max(ratios))
        return low if low == high else f"{low} to {high}"


Parts = Sequence[Measured]


def times(ratio: float) -> str:
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2f}x"


def results(text: str) -> Iterator[Result]:
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = (
            [c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines()
        )
        for row in rows:
            cells = dict(zip(header, row, strict=False))
            peer = cells.get("Peer") or cells.get("Best peer")
            case = f"{row[0]} vs {peer}" if peer else row[0]
            verdict = cells.pop("Target", "")
            target = RATIO.match(verdict)
            pair = [cells.get("prun") or cells.get("With"), cells.get("Peer's result")]
            pair[1] = pair[1] or cells.get("Without")
            figures = " vs ".join(re.sub(r" \(\d+ runs\)|\d+ runs, ", "", it) for it in pair if it)
            for column, cell in cells.items():
                if (ratio := RATIO.fullmatch(cell)) and float(ratio[1]) > 0:
                    label = case if column == "Speed-up" else f"{case}, {column}"
                    goal = float(target[1]) if target else None
                    missed = "missed" in verdict
                    # A row of several speed-ups has one verdict for all of them.
                    if column != "Speed-up" and goal:
                        missed = float(ratio[1]) < goal
                    yield Result(label.replace("`", ""), float(ratio[1]), goal, missed, figures)


class Plot:
    """Rows over an axis of speed-ups."""

    def __init__(self, parts: Parts) -> None:
        values = [v for part in parts for r in part.results for v in (r.ratio, r.target) if v]
        self.low = math.floor(math.log2(min(0.5, *values)))
        self.high = math.ceil(math.log2(max(2, *values)))
        self.y = 2 * ROW + 6
        self.shapes: list[str] = []

    def x(self, ratio: float) -> int:
        share = (math.log2(ratio) - self.low) / (self.high - self.low)
        return round(LABELS + 16 + share * (REMARKS - LABELS - 30))

    def text(self, x: int, y: int, words: str, style: str = "") -> None:
        self.shapes.append(f'<text x="{x}" y="{y + 4}"{style}>{escape(words)}</text>')

    def line(self, x: int, top: int, bottom: int, style: str) -> None:
        self.shapes.append(f'<path d="M{x} {top}V{bottom}" class="{style}"/>')

    def row(self, label: str, heading: bool = False) -> None:
        self.y += ROW + 5 * heading
        label = label if len(label) <= 56 else label[:55] + "…"
        self.text(4 if heading else 16, self.y, label, ' class="b"' if heading else "")

    def remark(self, words: str, colour: str) -> None:
        self.text(REMARKS, self.y, words, f' fill="{colour}"')

    def bar(self, result: Result) -> None:
        left, right = sorted([self.x(1), self.x(result.ratio)])
        box = f'x="{left}" y="{self.y - 5}" width="{max(right - left, 1)}" height="10"'
        self.shapes.append(f'<rect {box} fill="{result.colour}"/>')
        if result.target:
            self.line(self.x(result.target), self.y - 7, self.y + 7, "t")
        missed = ", missed" if result.missed else ""
        self.remark(times(result.ratio) + missed, LOSS if missed else result.colour)
        self.text(REMARKS + 90, self.y, result.figures)

    def dot(self, result: Result) -> None:
        place = f'cx="{self.x(result.ratio)}" cy="{self.y}" r="3.5"'
        self.shapes.append(f'<circle {place} fill="{result.colour}" opacity=".8"/>')

    def svg(self, key: str) -> str:
        body, self.shapes, bottom = self.shapes, [], self.y + ROW
        for power in range(self.low, self.high + 1):
            x = self.x(2.0**power)
            self.line(x, 2 * ROW + 4, bottom - 6, "g" if power else "o")
            crowded = self.high - self.low > 6 and power % 2
            for y in () if crowded else (2 * ROW - 6, bottom + 4):
                self.text(x, y, f"{2.0**power:g}x", ' text-anchor="middle"')
        self.text(self.x(1) - 6, 8, "slower", f' text-anchor="end" fill="{LOSS}" class="b"')
        self.text(self.x(1) + 6, 8, "prun is faster", f' fill="{WIN}" class="b"')
        self.text(4, 8, key)
        style = f"path{{stroke:{INK}}}.g{{opacity:.25}}.t{{stroke-width:3}}.b{{font-weight:bold}}"
        size = f'width="{WIDTH}" viewBox="0 0 {WIDTH} {bottom + ROW}"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"'
        head += f' font-size="11.5" fill="{INK}"><style>{style}</style>'
        return "\n".join([head, *self.shapes, *body, "</svg>\n"])


def bars(parts: Parts) -> str:
    plot = Plot(parts)
    for part in parts:
        plot.row(part.title, heading=True)
        for result in part.results:
            plot.row(result.label)
            plot.bar(result)
    data = json.dumps([asdict(part) for part in parts], ensure_ascii=False)
    plot.shapes.append(f"<metadata>{escape(data)}</metadata>")
    return plot.svg("A grey stroke marks the project's target.")


def parts_in(svg: str) -> list[Measured]:
    """What `bars` was given."""
    data = json.loads(unescape(svg.partition("<metadata>")[2].partition("</metadata>")[0]))
    return [Measured(**{**it, "results": [Result(**r) for r in it["results"]]}) for it in data]


def overview(suites: Sequence[tuple[str, Parts]]) -> str:
    plot = Plot([part for _, parts in suites for part in parts])
    for heading, parts in suites:
        plot.row(heading, heading=True)
        for part in parts:
            plot.row(part.title)
            for result in part.beside_peers():
                plot.dot(result)
            loses = any(result.ratio < 1 for result in part.beside_peers())
            plot.remark(part.span(), LOSS if loses else WIN)
    return plot.svg("A dot is one case against one competitor.")
