"""Text that suits where it goes: styled and fitted in a terminal, and plain in a pipe."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

BOLD, DIM, GREEN = "1", "2", "1;32"
WIDEST = 100


def styled(text: str, style: str | None) -> str:
    """Return the text in one of the styles, if a terminal will show it."""
    has_styles = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    if style is None or not has_styles or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{style}m{text}\x1b[0m"


def _columns() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def wrapped(text: str, indent: str = "") -> str:
    """Return the text in lines that fit."""
    options = {"initial_indent": indent, "subsequent_indent": indent}
    width = min(_columns(), WIDEST)
    return textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False, **options)  # type: ignore[arg-type]


def paragraph(text: str) -> str:
    """Return the text in lines that fit, after an empty one."""
    return "\n" + wrapped(text)


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the lines of a ranking: a place, a name, figures and a remark, under a row of titles.

    In a narrow terminal, the remarks get lines of their own, and then the last figures go.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    is_narrow = sum(widths) + 2 * (len(widths) - 1) > _columns()
    widths.pop()
    while sum(widths) + 2 * (len(widths) - 1) > _columns() and len(widths) > 4:
        widths.pop()
    for place, row in enumerate(rows):
        aligns = (str.ljust if column == 1 else str.rjust for column in range(len(widths)))
        cells = [
            align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=False)
        ]
        line = "  ".join(cells if is_narrow else [*cells, row[-1]]).rstrip()
        yield styled(line, {0: BOLD, 1: GREEN}.get(place))
        if is_narrow and place and row[-1]:
            yield styled(wrapped(row[-1], " " * (widths[0] + 4)), DIM)


def size(count: int) -> str:
    """Return a number of bytes in decimal units, such as "1.25 GB"."""
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def rounded(number: float) -> str:
    """Return three digits of an estimate, such as "5,760"."""
    return f"{float(f'{number:.3g}'):,.10g}"


def duration(seconds: float) -> str:
    """Return a time such as "1.25 s" or "80.1 ms"."""
    return f"{rounded(seconds)} s" if seconds >= 1 else f"{rounded(seconds * 1e3)} ms"
