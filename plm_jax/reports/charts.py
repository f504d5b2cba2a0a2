"""A chart for each logged figure, as inline SVG."""

import itertools
import math
import re
import statistics
from collections.abc import Iterator, Sequence

import pygal
from markupsafe import Markup
from pygal.style import Style

from plm_jax.reports.history import Curve, History

COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"  # Okabe and Ito's
_POINTS, _LARGEST = 200, 1e15
_TITLES = {"lr": "learning rate", "grad_norm": "gradient norm", "tokens_per_second": "tokens a second"}
_TITLES |= {"input_wait": "share of time waiting for input"}
_LOOK = {"background": "transparent", "plot_background": "transparent", "font_family": "system-ui, sans-serif"}
_LOOK |= {"guide_stroke_color": "#ccc", "major_guide_stroke_color": "#ccc", "stroke_opacity": "1"}


def charts(runs: Sequence[History]) -> Iterator[tuple[str, Markup]]:
    figures = {name.removeprefix("eval/") for run in runs for name, own in run.curves.items() if len(own) > 1}
    figures.discard("mfu")  # it has the shape of the tokens a second
    for figure in ["loss"] * ("loss" in figures) + sorted(figures - {"loss", *_TITLES}) + list(_TITLES):
        is_the_loss = all(run.curves.get(figure) == run.curves.get("loss") for run in runs)
        if figure in figures and (figure == "loss" or not is_the_loss):
            yield _TITLES.get(figure, figure), _chart(runs, figure)


def _chart(runs: Sequence[History], figure: str) -> Markup:
    lines = [
        (colour, curve, bool(prefix))
        for run, colour in zip(runs, itertools.cycle(COLOURS))
        for prefix in ("", "eval/")
        if (curve := _thinned(run.curves.get(prefix + figure, [])))
    ]
    style = Style(**_LOOK, colors=[colour for colour, _, _ in lines])
    style.label_font_size = style.major_label_font_size = 13
    chart = pygal.XY(style=style, js=[], width=480, height=260, margin=12, show_legend=False, max_scale=6)
    chart.config(value_formatter=_number, x_value_formatter=_number, truncate_label=-1, disable_xml_declaration=True)
    for _, points, held_out in lines:
        stroke = {"width": 2, "dasharray": "4, 4"} if held_out else {"width": 2}
        chart.add("", points, show_dots=held_out or len(points) == 1, dots_size=3.5, stroke_style=stroke)
    svg = re.sub("<script.*?</script>", "", chart.render(is_unicode=True))  # for tooltips, which we do not load
    return Markup(svg)  # it holds numbers, and no one's text


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _thinned(curve: Curve) -> Curve:
    """Rounded, since pygal never finds a scale for values that differ in their last bit alone."""
    curve = [(step, value) for step, value in curve if abs(value) < _LARGEST]
    groups = itertools.batched(curve, math.ceil(len(curve) / _POINTS) or 1)
    return [(group[-1][0], float(f"{statistics.fmean(value for _, value in group):.5g}")) for group in groups]
