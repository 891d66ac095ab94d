"""Builds HTML in which every plain string stays text."""

import html
from collections.abc import Sequence


class Markup(str):
    """HTML that is ready. Any other string is text."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    settings = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Markup) else html.escape(str(child)) for child in children)
    return Markup(f"<{name}{settings}>{inner}</{name}>")


def table(titles: Sequence[str], rows: Sequence[Sequence[object]], numbers_from: int) -> Markup:
    def row(cell: str, items: Sequence[object]) -> Markup:
        return tag("tr", *(tag(cell, x, class_="number" * (i >= numbers_from)) for i, x in enumerate(items)))

    return tag("table", row("th", titles), *(row("td", items) for items in rows))
