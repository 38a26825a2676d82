"""The predicted rate after each change, with its range."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vprof.render.chart import MOST_LANES, Chart, NoChart, draw_bars, first_of, ink, lanes_height
from vprof.render.colours import NEUTRAL, ROW_COLOURS
from vprof.topics.plan.result import Plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FASTER, _SLOWER = ROW_COLOURS["moe"], ROW_COLOURS["comm_transfer"]


def plan_chart(plan: Plan) -> Chart | NoChart:
    options = [each for each in plan.outcomes if each.fits is not False and each.tokens_per_s_per_request]
    if not options:
        return NoChart("no change both fits and has a rate. Under speculation, give the acceptance length.")
    now_rate = plan.now.tokens_per_s_per_request if plan.now.fits is not False else None
    shown = [*([plan.now] if now_rate else []), *options[:MOST_LANES]]
    now_name = f"now ({'measured' if plan.baseline.measured_step_ms else 'predicted'})"
    names = [now_name if each is plan.now else each.label for each in shown]
    rates = [each.tokens_per_s_per_request or 0 for each in shown]
    colours = [
        NEUTRAL if each is plan.now else _FASTER if rate >= (now_rate or 0) else _SLOWER
        for each, rate in zip(shown, rates, strict=True)
    ]

    def draw(ax: Axes) -> None:
        draw_bars(ax, names, [(0, rate) for rate in rates], colours, "tokens/s per request")
        lows = [each.tokens_per_s_per_request_low or 0 for each in shown]
        highs = [each.tokens_per_s_per_request_high or 0 for each in shown]
        ax.hlines(range(len(shown)), lows, highs, color=ink(ax), linewidth=1.2)

    reading = (
        "Each bar is the rate that one request is predicted to get, and each line its range. More requests at once "
        f"lower that rate, but raise the rate in all.{first_of(MOST_LANES, len(options), 'changes')}"
    )
    key = {label: colour for label, colour in (("faster", _FASTER), ("slower", _SLOWER)) if colour in colours}
    return Chart("What each change would give", reading, draw, lanes_height(names), key if now_rate else {})
