"""Building the page as a tree. Only the serialiser writes markup, so a name can never become any."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

_LONGEST_NAME = 120  # letters


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """An HTML or SVG element. An attribute's `_` stands for `-`, and is dropped at the end, as in `class_`."""
    element = Element(name)
    for key, value in attributes.items():
        text = f"{round(value, 1):g}" if isinstance(value, float) else str(value)
        element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def points(coordinates: Iterable[Iterable[float]]) -> str:
    """The `points` of an SVG line or polygon."""
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in coordinates)


def shortened(text: str, letters: int = _LONGEST_NAME) -> str:
    """A name, without its middle if it is too long."""
    if len(text) <= letters:
        return text
    head = letters // 2
    return f"{text[:head]}…{text[head + 1 - letters :]}"


def table(headings: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    """A table that has names in its first column and figures in the others. It scrolls if it is large."""
    head = tag("tr", *(tag("th", heading) for heading in headings))
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="card figures")


def note(*children: Element | str) -> Element:
    """A paragraph that explains what follows."""
    return tag("p", *children, class_="note")
