"""Make the README's pictures in docs/pictures: the demo's drawings, and a chart of a table in docs/performance.md.

python -m scripts.make_pictures
"""

import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

import cv2
import numpy as np

from pipeline import Detector

ROOT = Path(__file__).resolve().parents[1]
PICTURES = ROOT / "docs" / "pictures"
PERFORMANCE = ROOT / "docs" / "performance.md"

HEADING = "A folder of JPEGs"
WIDTH = 720
LONGEST_BAR = 650
TOP = 30
ROW_HEIGHT = 42
# Both colours have a contrast of 4 or more with a white page and with a dark one, so the chart needs no themes.
GREY = "#787878"
BLUE = "#2f78dc"

SCENES = ("scene16.jpg", "scene04.jpg", "scene10.jpg")  # of one size
GAP = 8


@dataclass(frozen=True)
class Bar:
    """A row of the table. Those in bold are ours."""

    label: str
    images_per_second: int
    is_ours: bool


def read_bars(page: str) -> list[Bar]:
    """Read the first table under HEADING, whose first columns are the contestant and its images/s."""
    table = re.search(rf"^#+ {HEADING}\n.*?^(\|.*?\|)$(?!\n\|)", page, re.MULTILINE | re.DOTALL)
    if not table:
        raise SystemExit(f'{PERFORMANCE} has no table under "{HEADING}"')
    bars = []
    for row in table[1].splitlines()[2:]:
        label, rate = row.split("|")[1:3]
        bars.append(Bar(_plain(label), int(_plain(rate).replace(",", "")), is_ours="**" in label))
    return bars


def _plain(cell: str) -> str:
    """Take Markdown's links, emphasis and code marks off a cell."""
    without_links = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", cell)
    return re.sub(r"[*`]", "", without_links).strip()


def chart(bars: list[Bar]) -> str:
    """Draw the bars as SVG. A ceiling is no contestant, so it gets only an outline."""
    fastest = max(bar.images_per_second for bar in bars)
    height = TOP + ROW_HEIGHT * len(bars)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
        f' font-family="system-ui, sans-serif" font-size="14" fill="{GREY}">',
        f'<text x="1" y="16" font-size="16" font-weight="bold">{HEADING}, in images/s</text>',
    ]
    for number, bar in enumerate(bars):
        length = LONGEST_BAR * bar.images_per_second / fastest
        text_style = f' fill="{BLUE}" font-weight="bold"' if bar.is_ours else ""
        bar_style = f' fill="none" stroke="{GREY}"' if bar.label.startswith("ceiling") else ""
        lines += [
            f'<g transform="translate(1 {TOP + ROW_HEIGHT * number})"{text_style}>',
            f'  <text y="14">{escape(bar.label, quote=False)}</text>',
            f'  <rect y="20" width="{length:.1f}" height="14" rx="2"{bar_style}/>',
            f'  <text x="{length + 6:.1f}" y="32">{bar.images_per_second:,}</text>',
            "</g>",
        ]
    return "\n".join([*lines, "</svg>", ""])


def demo_drawings() -> np.ndarray:
    """Run the demo model on three of its samples, and put the drawings side by side."""
    with Detector(ROOT / "weights" / "demo.pt", device="cpu") as detector:
        drawings = [detector(ROOT / "samples" / "images" / name).plot() for name in SCENES]
    framed = [np.pad(drawing, ((0, 0), (GAP, 0), (0, 0)), constant_values=255) for drawing in drawings]
    return np.hstack(framed)[:, GAP:]


def main() -> None:
    PICTURES.mkdir(exist_ok=True)
    bars = read_bars(PERFORMANCE.read_text(encoding="utf-8"))
    (PICTURES / "speed.svg").write_text(chart(bars), encoding="utf-8")
    cv2.imwrite(str(PICTURES / "demo.jpg"), demo_drawings(), [cv2.IMWRITE_JPEG_QUALITY, 88])


if __name__ == "__main__":
    main()
