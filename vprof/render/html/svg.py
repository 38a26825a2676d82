"""A chart as inline SVG, whose text takes the page's colour."""

import io
import re
import warnings

import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure

from vprof.render.chart import Chart

WIDTHS_IN = {"wide": 8.6, "narrow": 3.7}
_INK = "#010203"
_DPI = 192
_STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    "axes.linewidth": 0.6,
    "font.size": 9.5,
    "svg.fonttype": "none",
}


def svg(chart: Chart, width: str, number: int) -> Markup:
    # The salt keeps one figure's ids apart from another's, and a page the same from run to run.
    style = {**_STYLE, "svg.hashsalt": f"{width}{number}"}
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure, text = Figure((WIDTHS_IN[width], chart.height_in), layout="constrained"), io.StringIO()
        chart.draw(figure.add_subplot())
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", dpi=_DPI, transparent=True, metadata=metadata)
    drawn = re.sub(r'<g id="[^"]*"', "<g", text.getvalue().partition("<svg")[2])
    return Markup(f'<svg class="{width}"' + drawn.replace(_INK, "currentColor"))
