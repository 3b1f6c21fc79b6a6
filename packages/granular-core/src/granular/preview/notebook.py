"""The table that a notebook shows for a reader."""

import base64
import html
from typing import Any

from granular.codecs import StoredValue
from granular.preview import cells
from granular.preview.media import convert_media

# The most that is shown: datapoints, keys, items of a sequence, text, and a thumbnail's pixels.
ROWS, KEYS, ITEMS, CHARACTERS, SIDE = 5, 12, 4, 120, 96
_CELL = "text-align:left;vertical-align:top;max-width:26em;overflow-wrap:break-word"


def notebook_table(reader: Any, keys: list[str]) -> str:
    """Return HTML for the first of these keys in a reader's first datapoints."""
    spec, rows = {key: reader.spec[key] for key in keys[:KEYS]}, range(min(len(reader), ROWS))
    head = "".join(
        f'<th style="{_CELL}">{_text(key)}<br>{_faint(kind)}</th>' for key, kind in spec.items()
    )
    columns = []
    for key in spec:
        with reader.stored(key) as stored:
            columns.append([_datapoint(stored, key, row) for row in rows])
    body = "".join(
        f"<tr><th>{row}</th>"
        + "".join(f'<td style="{_CELL}">{column[row]}</td>' for column in columns)
        + "</tr>"
        for row in rows
    )
    counts = f"{len(rows)} of {len(reader):,} datapoints, {len(spec)} of {len(reader.spec):,} keys"
    # Without these classes, Jupyter would typeset stored text between dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table>"
        f"<p>{_faint(f'{type(reader).__name__}: {counts}')}</p></div>"
    )


def _text(text: str) -> str:
    return html.escape(text.encode(errors="backslashreplace").decode())


def _faint(text: str) -> str:
    return f'<small style="opacity:0.7;font-weight:normal">{_text(text)}</small>'


def _datapoint(stored: Any, key: str, index: int) -> str:
    try:
        found = stored.find(index, key)
        if isinstance(found, StoredValue):
            return _value(found)
        items = [_value(found.at(item)) for item in range(found.length)[:ITEMS]]
    except Exception as error:
        return f"<i>Error:</i> {_text(cells.error_text(error))}"
    shown = " · ".join([*items, "…"] if found.length > ITEMS else items)
    return f"{shown} {_faint(f'(length {found.length:,})')}"


def _value(value: StoredValue) -> str:
    cell = cells.describe_value(value)
    if cell["kind"] == "missing":
        return f"<i>{_faint('missing')}</i>"
    if cell["kind"] == "image" and (thumbnail := _thumbnail(value)):
        return f'<img alt="" style="display:inline" src="data:image/png;base64,{thumbnail}">'
    if "text" not in cell:
        return _faint(f"{cell.get('title', cell['kind'])}, {cell['note']}")
    if blank := cell.get("blank"):
        return f"<i>{_faint(blank)}</i>"
    text = cell["text"][:CHARACTERS]
    text += "…" if cell["more"] or text != cell["text"] else ""
    title = f"{_faint(cell['title'])} " if "title" in cell else ""
    return f'{title}<span style="white-space:pre-wrap">{_text(text)}</span>'


def _thumbnail(value: StoredValue) -> str | None:
    if not value.content or value.content.size > 8 * cells.BRIEF.whole:
        return None
    try:
        return base64.b64encode(convert_media(value, SIDE)).decode()
    except (KeyError, ImportError):  # No codec is installed.
        return None
