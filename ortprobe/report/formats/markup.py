"""The only ways in which a report's strings enter the page."""

from __future__ import annotations

from html import escape

from ortprobe.text import paragraph, printable


def tag(name: str, text: str, classes: str = "") -> str:
    opening = f'{name} class="{classes}"' if classes else name
    return f"<{opening}>{escape(printable(text))}</{name}>"


def paragraphs(text: str, classes: str = "") -> str:
    return "".join(tag("p", line, classes) for line in paragraph(text))
