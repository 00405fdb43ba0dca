"""Renders the HTML reports. Each extends one template with one style sheet, and fetches nothing."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2

COLOURS = ("#1565c0", "#d45d00", "#2e7d32", "#6a1b9a", "#00838f", "#ad1457", "#827717", "#5d4037", "#455a64")


def render(template: str, title: str, heading: str, **values: Any) -> str:
    """Returns the page of a template in this folder. All values are escaped."""
    return _environment().get_template(template).render(title=title, heading=heading, colours=COLOURS, **values)


def summary_page(title: str, heading: str, rows: Sequence[tuple[str, str]]) -> str:
    """Returns a page with one table of labels and values. A label that starts with a space is indented."""
    return render("summary.html", title, heading, summary=rows)


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # Most runs of a command write no page.

    return jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
