"""The plots of docs/benchmarks.md, drawn from its tables, so that they cannot disagree.

Every cell such as `1.25x` is a speed-up. The scale is logarithmic, so that a loss by some factor is
as long as a win by that factor.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

# Middle tones, which can be read on white and on black, and told apart by the colour-blind.
INK, WIN, LOSS = "#777f89", "#2f81e0", "#e0620d"
WIDTH, LABELS, ROW = 760, 340, 17
FOLDER = "plots"
PART = re.compile(r"<!-- (\w+)\.\w+ -->\n### (.*?)\n(.*?)<!-- end ", re.DOTALL)
RATIO = re.compile(r"\**([\d.]+)x\**")


@dataclass
class Result:
    label: str
    ratio: float
    target: float | None
    missed: bool

    @property
    def colour(self) -> str:
        return LOSS if self.ratio < 1 else WIN

    @property
    def is_floor(self) -> bool:
        """Whether it compares with a program that does only part of a launcher's work."""
        return "vs bare " in self.label


Parts = list[tuple[str, list[Result]]]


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
            for column, cell in cells.items():
                if (ratio := RATIO.fullmatch(cell)) and float(ratio[1]) > 0:
                    label = case if column == "Speed-up" else f"{case}, {column}"
                    goal = float(target[1]) if target else None
                    yield Result(label.replace("`", ""), float(ratio[1]), goal, "missed" in verdict)


class Plot:
    """Rows over an axis of speed-ups."""

    def __init__(self, parts: Parts) -> None:
        values = [v for _, part in parts for r in part for v in (r.ratio, r.target) if v]
        self.low = math.floor(math.log2(min(0.5, *values)))
        self.high = math.ceil(math.log2(max(2, *values)))
        self.y = 2 * ROW + 6
        self.shapes: list[str] = []

    def x(self, ratio: float) -> int:
        share = (math.log2(ratio) - self.low) / (self.high - self.low)
        return round(LABELS + 16 + share * (WIDTH - LABELS - 150))

    def text(self, x: int, y: int, words: str, style: str = "") -> None:
        self.shapes.append(f'<text x="{x}" y="{y + 4}"{style}>{escape(words)}</text>')

    def line(self, x: int, top: int, bottom: int, style: str) -> None:
        self.shapes.append(f'<path d="M{x} {top}V{bottom}" class="{style}"/>')

    def row(self, label: str, heading: bool = False) -> None:
        self.y += ROW + 5 * heading
        label = label if len(label) <= 56 else label[:55] + "…"
        self.text(4 if heading else 16, self.y, label, ' class="b"' if heading else "")

    def remark(self, words: str, colour: str) -> None:
        self.text(WIDTH - 124, self.y, words, f' fill="{colour}"')

    def bar(self, result: Result) -> None:
        left, right = sorted([self.x(1), self.x(result.ratio)])
        box = f'x="{left}" y="{self.y - 5}" width="{max(right - left, 1)}" height="10"'
        self.shapes.append(f'<rect {box} fill="{result.colour}"/>')
        if result.target:
            self.line(self.x(result.target), self.y - 7, self.y + 7, "t")
        missed = ", missed" if result.missed else ""
        self.remark(f"{result.ratio:.2f}x{missed}", LOSS if missed else result.colour)

    def dot(self, result: Result) -> None:
        place = f'cx="{self.x(result.ratio)}" cy="{self.y}" r="3.5"'
        self.shapes.append(f'<circle {place} fill="{result.colour}" opacity=".8"/>')

    def svg(self, key: str) -> str:
        body, self.shapes, bottom = self.shapes, [], self.y + ROW
        for power in range(self.low, self.high + 1):
            x = self.x(2.0**power)
            self.line(x, 2 * ROW + 4, bottom - 6, "g" if power else "o")
            crowded = self.high - self.low > 7 and power % 2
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
    for title, part in parts:
        plot.row(title, heading=True)
        for result in part:
            plot.row(result.label)
            plot.bar(result)
    return plot.svg("A grey stroke marks the target.")


def overview(suites: Sequence[tuple[str, Parts]]) -> str:
    peers_only = [
        (heading, [(title, [r for r in part if not r.is_floor]) for title, part in parts])
        for heading, parts in suites
    ]
    plot = Plot([part for _, parts in peers_only for part in parts])
    for heading, parts in peers_only:
        plot.row(heading, heading=True)
        for title, part in filter(lambda part: part[1], parts):
            plot.row(title)
            for result in part:
                plot.dot(result)
            low, high = min(r.ratio for r in part), max(r.ratio for r in part)
            span = f"{low:.2f}x" + (f" to {high:.2f}x" if high > low else "")
            plot.remark(span, LOSS if low < 1 else WIN)
    return plot.svg("A dot is one case against one peer.")


def redraw(page: Path) -> None:
    """Draw every plot again, and see that each stands under its heading."""
    text = re.sub(rf"^!\[.*\]\({FOLDER}/.*\)\n\n", "", page.read_text(), flags=re.MULTILINE)
    sections = re.split(r"^(?=## )", text, flags=re.MULTILINE)
    pictures: dict[str, str] = {}
    suites = []

    def show(index: int, name: str, words: str, svg: str) -> None:
        pictures[f"{name}.svg"] = svg
        link = f"\n\n![{words}]({FOLDER}/{name}.svg)\n\n"
        sections[index] = sections[index].replace("\n\n", link, 1)

    for index, section in enumerate(sections):
        found = PART.findall(section)
        parts = [(title, part) for _, title, body in found if (part := list(results(body)))]
        if parts:
            heading = section.splitlines()[0].removeprefix("## ")
            suites.append((heading, parts))
            show(index, found[0][0], f"{heading}: the speed-ups in the tables below", bars(parts))
    for index, section in enumerate(sections):
        if section.startswith("## Overview\n") and suites:
            show(index, "overview", "Every speed-up over a peer", overview(suites))

    folder = page.with_name(FOLDER)
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.svg"):
        old.unlink()
    for name, svg in pictures.items():
        (folder / name).write_text(svg, encoding="utf-8")
    page.write_text("".join(sections))
