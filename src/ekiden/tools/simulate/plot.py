"""A result as one SVG picture that needs no script and no other file."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ekiden.tools.bench.outcomes import Outcome
from ekiden.tools.simulate.report import Result, Worker
from ekiden.tools.simulate.text import describe

WIDTH, MARGIN, LINE = 1000, 24, 19
PANEL_WIDTH, PANEL_HEIGHT, LEFT, ABOVE, BELOW = 400, 190, 56, 44, 44
MAX_BINS, REQUESTS_PER_BIN = 40, 20
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#666"
ROLES = {"both": ("prefill and decode", BLUE), "context": ("prefill", ORANGE), "generation": ("decode", GREEN)}


class Axis(NamedTuple):
    ticks: list[float]
    scale: Callable[[float], float] = float

    def share(self, value: float) -> float:
        low, high = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        return (self.scale(value) - low) / (high - low)


class Series(NamedTuple):
    name: str
    colour: str
    points: list[tuple[float, float]]


def draw(result: Result) -> str:
    report, rows = result.report, describe(result.report)
    end_sec = max(one.sent_sec for one in result.outcomes) or report.duration_s
    count = min(len(result.outcomes) // REQUESTS_PER_BIN + 1, MAX_BINS)
    bin_sec, bins = end_sec / count, {(index + 0.5) * end_sec / count: list[Outcome]() for index in range(count)}
    middles = list(bins)
    for one in result.outcomes:
        bins[middles[min(int(one.sent_sec / bin_sec), count - 1)]].append(one)
    time = _linear(end_sec)
    arrived = Series("arrived", GREY, [(at, len(part) / bin_sec) for at, part in bins.items()])
    good = [(at, sum(map(report.goals.met_by, part)) / bin_sec) for at, part in bins.items()]
    first = {at: [one.ttft_ms for one in part] for at, part in bins.items()}
    pace = {at: [one.tpot_ms for one in part if one.output_len > 1] for at, part in bins.items()}
    load = _linear(max(rate for _, rate in arrived.points))
    panels = [
        _latency("First token, ms", first, report.goals.ttft_ms, time),
        _latency("Per output token, ms", pace, report.goals.tpot_ms, time),
        _lines("Requests a second", time, load, [arrived, Series("met the goals", GREEN, good)]),
        _workers(report.workers),
    ]
    top, step = 2 * MARGIN + LINE * len(rows) + 16, ABOVE + PANEL_HEIGHT + BELOW
    parts = []
    for index, (name, value) in enumerate(rows.items()):
        y = MARGIN + 40 + LINE * index
        parts += [label(MARGIN, y, name, f'fill="{GREY}"'), label(MARGIN + 130, y, value)]
    for index, panel in enumerate(panels):
        x, y = MARGIN + LEFT + index % 2 * (WIDTH // 2 - MARGIN), top + ABOVE + index // 2 * step
        parts += [f'<g transform="translate({x} {y})">', *panel, "</g>"]
    return picture("Simulated fleet", WIDTH, top + 2 * step + 8, parts)


def picture(title: str, width: int, height: int, parts: Sequence[str]) -> str:
    size = f'viewBox="0 0 {width} {height}" width="{width}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" role="img">'
    paper = f'<title>{escape(title)}</title><rect width="100%" height="100%" fill="white"/>'
    heading = label(MARGIN, MARGIN + 12, title, 'font-size="18" font-weight="bold"')
    return "\n".join([head, paper, heading, *parts, "</svg>\n"])


def _latency(title: str, bins: dict[float, list[float]], goal_ms: float, time: Axis) -> Iterator[str]:
    series = [
        Series(f"p{rank}", colour, [(at, float(np.percentile(part, rank))) for at, part in bins.items() if part])
        for rank, colour in ((50, BLUE), (90, ORANGE))
    ]
    series.append(Series("goal", GREY, [(0, goal_ms), (time.ticks[-1], goal_ms)]))
    values = [ms for one in series for _, ms in one.points]
    return _lines(title, time, _logarithmic(min(values), max(values)), series)


def _lines(title: str, time: Axis, values: Axis, series: Sequence[Series]) -> Iterator[str]:
    yield from _frame(title, values, [one[:2] for one in series], "time of arrival, s")
    for tick in time.ticks:
        yield label(PANEL_WIDTH * time.share(tick), PANEL_HEIGHT + 17, f"{tick:,.8g}", 'text-anchor="middle"')
    for _, colour, points in series:
        places = [(PANEL_WIDTH * time.share(x), PANEL_HEIGHT * (1 - values.share(y))) for x, y in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>'
        if len(places) == 1:
            yield f'<circle cx="{places[0][0]:.1f}" cy="{places[0][1]:.1f}" r="3" fill="{colour}"/>'


def _workers(workers: Sequence[Worker]) -> Iterator[str]:
    legend = [ROLES[role] for role, _ in groupby(one.role for one in workers)]
    yield from _frame("Time in steps, %", Axis([0, 25, 50, 75, 100]), legend, "workers")
    width = PANEL_WIDTH / len(workers)
    for index, one in enumerate(workers):
        place = f'x="{(index + 0.1) * width:.2f}" y="{PANEL_HEIGHT * (1 - one.busy):.1f}"'
        size = f'width="{0.8 * width:.2f}" height="{PANEL_HEIGHT * one.busy:.1f}"'
        yield f'<rect {place} {size} fill="{ROLES[one.role][1]}"/>'


def _frame(title: str, values: Axis, legend: Sequence[tuple[str, str]], below: str) -> Iterator[str]:
    yield label(0, -14, title, 'font-weight="bold"')
    keys = "".join(f'<tspan dx="12" fill="{colour}">■ {name}</tspan>' for name, colour in legend)
    yield f'<text x="{PANEL_WIDTH}" y="-14" text-anchor="end">{keys}</text>'
    yield label(PANEL_WIDTH / 2, PANEL_HEIGHT + 35, below, f'text-anchor="middle" fill="{GREY}"')
    for tick in values.ticks:
        y = PANEL_HEIGHT * (1 - values.share(tick))
        yield f'<path d="M0 {y:.1f}h{PANEL_WIDTH}" stroke="#ddd"/>'
        yield label(-6, y + 4, f"{tick:,.8g}", 'text-anchor="end"')


def _linear(highest: float) -> Axis:
    """From 0, in round steps."""
    unit = 10.0 ** math.floor(math.log10(highest / 8))
    step = next(size * unit for size in (1, 2, 5, 10, 20) if highest <= 8 * size * unit)
    return Axis([index * step for index in range(math.ceil(highest / step) + 1)])


def _logarithmic(lowest: float, highest: float) -> Axis:
    powers = range(math.floor(math.log10(lowest)) - 1, math.floor(math.log10(highest)) + 2)
    ticks = [size * 10.0**power for power in powers for size in ((1, 2, 5) if len(powers) < 6 else (1,))]
    return Axis(ticks[bisect_right(ticks, lowest) - 1 : bisect_right(ticks, highest) + 1], math.log10)


def label(x: float, y: float, text: str, style: str = "") -> str:
    printable = "".join(filter(str.isprintable, text))  # XML has no way to write control characters
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(printable)}</text>'
