"""The frame of a page, which needs no network and runs no script, and the only ways for strings into it."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from importlib import resources

from ortprobe.text import paragraph, printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(title: str, body: Iterable[str]) -> str:
    style = resources.files("ortprobe.report.formats").joinpath("page.css").read_text(encoding="utf-8")
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">',
        f"{tag('title', f'ortprobe: {title}')}<style>\n{style}</style></head><body>",
        *body,
        "</body></html>\n",
    ]
    return "\n".join(parts)


def tag(name: str, text: str, classes: str = "") -> str:
    opening = f'{name} class="{classes}"' if classes else name
    return f"<{opening}>{escape(printable(text))}</{name}>"


def paragraphs(text: str, classes: str = "") -> str:
    return "".join(tag("p", line, classes) for line in paragraph(text))


def with_code(text: str, classes: str) -> str:
    """A sentence, and the indented lines to paste that may follow it."""
    first, *rest = paragraph(text)
    code = "\n".join(escape(line.removeprefix("  ")) for line in rest)
    return tag("p", first, classes) + (f"<pre>{code}</pre>" if rest else "")
