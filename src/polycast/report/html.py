"""The parts of an HTML page that holds its pictures, has no script and needs no network."""

import base64
import io
import threading
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice
from typing import TYPE_CHECKING

from polycast.base.errors import import_extra
from polycast.polynomial.text import escape_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_TABLE_ROWS = 40

_STYLE = """
body { margin: 0 auto; padding: 20px 24px; max-width: 1040px; color: #22303c; background: #fff;
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0; }
h2 { font-size: 18px; margin: 22px 0 8px; padding-top: 12px; border-top: 1px solid #dde3e8; }
p { margin: 4px 0; }
.quiet, th { color: #5b6b79; font-size: 13px; font-weight: 400; }
#verdict { margin: 12px 0; padding: 10px 16px; border-left: 6px solid #c98a00;
  background: #fff7e3; }
#verdict.Proved { border-color: #1e8a4c; background: #eaf7ef; }
#verdict.Mismatch { border-color: #c62f2f; background: #fdecec; }
#verdict .claim { font-size: 17px; }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr));
  gap: 10px 28px; align-items: start; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 8px; text-align: right; border-bottom: 1px solid #edf0f3; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
figure { margin: 0; }
figure.wide { grid-column: 1 / -1; }
figcaption { font-weight: 600; margin-bottom: 2px; }
img { width: 100%; display: block; }
pre { margin: 0; padding: 10px; background: #f5f7f9; white-space: pre-wrap; font-size: 12.5px; }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_RENDER_LOCK = threading.Lock()  # matplotlib's settings and Python's warning filters are shared


def render_page(title: str, body: str) -> str:
    """Return the whole document. `title` is text, and `body` is HTML."""
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>polycast: {escape_text(title)}</title>
<style>{_STYLE}</style></head>
<body><h1>{escape_text(title)}</h1>
{body}
</body></html>
"""


def render_verdict(status: str, claim: str, details: Iterable[str]) -> str:
    """Return the banner, whose colour follows `status`."""
    heading = f'<p class="claim"><b>{status}.</b> {escape(claim)}</p>'
    return f'<div id="verdict" class="{status}">{heading}{"".join(map(render_note, details))}</div>'


def render_note(text: str) -> str:
    return f'<p class="quiet">{escape_text(text)}</p>'


def render_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], row_count: int = 0
) -> str:
    """Return the first MAX_TABLE_ROWS rows, and say how many of `row_count` are omitted."""

    def render_row(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape_text(str(cell))}</{tag}>' for cell in cells)}</tr>"

    lines = [render_row("td", cells) for cells in islice(rows, MAX_TABLE_ROWS)]
    note = render_note(f"and {row_count - len(lines):,} more") if row_count > len(lines) else ""
    return f"<div><table>{render_row('th', header)}{''.join(lines)}</table>{note}</div>"


def render_figure(title: str, figure: Figure, is_wide: bool = False) -> str:
    """Return the figure as an inline SVG image. Its text stays text, in the browser's fonts."""
    stream, settings = io.BytesIO(), {"svg.fonttype": "none", "svg.hashsalt": "polycast"}
    with (
        _RENDER_LOCK,
        import_extra("matplotlib", "plot").rc_context(settings),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
    caption, attributes = escape_text(title), ' class="wide"' * is_wide
    image = f'<img alt="{caption}" src="{source}">'
    return f"<figure{attributes}><figcaption>{caption}</figcaption>{image}</figure>"


def escape_text(text: str) -> str:
    return escape(escape_name(text))
