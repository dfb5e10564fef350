"""The speeds of `cpu.py` as bars, each as long as its share of the hardware's limit."""

from typing import NamedTuple

from ekiden.tools.simulate.plot import BLUE, GREEN, GREY, MARGIN, ORANGE, label, picture

ENGINES = {"ekiden": ("Ekiden", BLUE), "openvino": ("OpenVINO GenAI", ORANGE), "llama.cpp": ("llama.cpp", GREEN)}
WIDTH, LEFT, TOP, FULL_BAR = 900, 280, 96, 500
BAR, GAP = 16, 16
RIGHT_ALIGNED = 'text-anchor="end"'


class Rate(NamedTuple):
    tokens_per_s: float
    share: float

    def __str__(self) -> str:
        return f"{self.tokens_per_s:,.0f} ({self.share:.0%})"


def lead(rates: dict[str, Rate]) -> str:
    """Ekiden over the best of the others, if there are both."""
    others = [rate.tokens_per_s for engine, rate in rates.items() if engine != "ekiden"]
    return f"{rates['ekiden'].tokens_per_s / max(others):.2f}x" if others and "ekiden" in rates else ""


def draw(title: str, rows: dict[str, dict[str, Rate]]) -> str:
    engines = list(next(iter(rows.values())))
    pitch = len(engines) * BAR + GAP
    bottom = TOP + len(rows) * pitch - GAP // 2
    keys = "".join(f'<tspan dx="{GAP}" fill="{ENGINES[one][1]}">■ {ENGINES[one][0]}</tspan>' for one in engines)
    parts = [
        f'<text x="{LEFT - GAP}" y="{TOP - 24}">{keys}</text>',
        label(WIDTH - MARGIN, TOP - 24, "Ekiden / best peer", f'{RIGHT_ALIGNED} fill="{GREY}"'),
        label(LEFT + FULL_BAR / 2, bottom + 38, "share of the hardware's limit", f'text-anchor="middle" fill="{GREY}"'),
    ]
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path d="M{LEFT + share * FULL_BAR} {TOP - GAP // 2}V{bottom}" stroke="#ddd"/>')
        parts.append(label(LEFT + share * FULL_BAR, bottom + 17, f"{share:.0%}", 'text-anchor="middle"'))
    for index, (name, rates) in enumerate(rows.items()):
        top = TOP + index * pitch
        middle = top + len(engines) * BAR / 2 + 4
        parts.append(label(LEFT - 10, middle, name, RIGHT_ALIGNED))
        parts.append(label(WIDTH - MARGIN, middle, lead(rates), f'{RIGHT_ALIGNED} font-size="16" font-weight="bold"'))
        for place, (engine, rate) in enumerate(rates.items()):
            y, length, colour = top + place * BAR, rate.share * FULL_BAR, ENGINES[engine][1]
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="{BAR - 2}" fill="{colour}"/>')
            parts.append(label(LEFT + length + 5, y + BAR - 4, f"{rate.tokens_per_s:,.0f}"))
    return picture(title, WIDTH, bottom + 54, parts)
