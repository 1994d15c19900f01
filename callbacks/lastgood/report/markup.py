"""HTML in which every plain string is text."""

import html
from collections.abc import Iterable, Sequence

from lastgood.core import display


class Markup(str):
    """HTML that this package made. Any operation on it gives a plain string, which is escaped."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    """None is left out. An attribute's name may end in `_`, and has `_` for `-`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(display.line(value))}"'
        for key, value in attributes.items()
    )
    content = "".join(
        child if isinstance(child, Markup) else html.escape(display.lines(str(child)), quote=False)
        for child in children
        if child is not None
    )
    return Markup(f"<{name}{pairs}>{content}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("tr", *(tag("th", heading) for heading in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("thead", head), tag("tbody", *body))


def swatch(colour: str) -> Markup:
    return tag("span", class_="swatch", style=f"background:{colour}")
