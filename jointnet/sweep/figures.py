"""A sweep's plots, each as a PNG."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from jointnet.evaluate.aggregation import HEADLINES, METRICS
from jointnet.sweep.grid import Grid, Setting
from jointnet.sweep.statistics import Estimate
from jointnet.sweep.table import Row, list_measured_metrics, parse_number
from jointnet.utils.html_templates import COLORS
from jointnet.utils.plots import create_subplots, encode_png

MAX_ANNOTATED_POINT_COUNT = 40
MAX_TICK_LABEL_LENGTH = 14


def _sort_values(values: list[str]) -> list[str]:
    """Sort numbers in ascending order, and leave other values as given."""
    return values if any(isinstance(parse_number(value), str) for value in values) else sorted(values, key=float)


def _label_axis(axis: Axis, key: str, values: list[str]) -> None:
    """Values are evenly spaced, since a logarithmic axis cannot show 0."""
    labels = [
        value if len(value) <= MAX_TICK_LABEL_LENGTH else f"…{value[1 - MAX_TICK_LABEL_LENGTH :]}" for value in values
    ]
    axis.set_ticks(range(len(values)), labels, parse_math=False, rotation=25 if sum(map(len, labels)) > 30 else 0)
    axis.set_label_text(key, parse_math=False, fontsize=9)


def _find_row(rows: Sequence[Row], changes: Setting) -> Row | None:
    """The row whose setting is the baseline's with `changes` applied."""
    return next((row for row in rows if row.setting == rows[0].setting | changes), None)


def _get_estimate(row: Row | None, metric: str) -> Estimate:
    return row.estimates[metric] if row and metric in row.estimates else Estimate(np.nan)


def _plot_against_keys(rows: Sequence[Row], grid: Grid, metrics: Sequence[str]) -> bytes:
    """Each metric against each key, with the other keys at the baseline."""
    figure, panels = create_subplots(len(grid) * len(metrics), len(metrics))
    for panel, (key, metric) in zip(panels, product(grid, metrics), strict=True):
        values = _sort_values(grid[key])
        means = []
        for index, value in enumerate(values):
            row = _find_row(rows, {key: value})
            mean, low, high = _get_estimate(row, metric)
            error_bars = None if low is None or high is None else np.abs([[mean - low], [high - mean]])
            panel.errorbar(index, mean, error_bars, fmt="o", capsize=3, color=COLORS[row is rows[0]])
            means.append(mean)
        panel.plot(means, color=COLORS[0], linewidth=1, zorder=0)
        panel.set_xlim(-0.5, len(values) - 0.5)
        panel.set_ylabel(METRICS[metric].heading, fontsize=9)
        panel.grid(alpha=0.25, axis="y")
        panel.ticklabel_format(axis="y", useOffset=False)
        _label_axis(panel.xaxis, key, values)
    return encode_png(figure)


def _draw_heat_map(panel: Axes, means: np.ndarray, metric: str) -> None:
    colormap = "viridis_r" if METRICS[metric].lower_is_better else "viridis"
    image = panel.imshow(means, colormap, origin="lower", aspect="auto")
    for (y, x), mean in np.ndenumerate(means):
        is_dark = np.isfinite(mean) and np.mean(image.to_rgba(np.array(mean))[:3]) < 0.47
        text = f"{mean:.1f}" if np.isfinite(mean) else "–"
        panel.text(x, y, text, ha="center", va="center", fontsize=9, color="white" if is_dark else "black")
    panel.set_title(METRICS[metric].heading, fontsize=10)


def _plot_heat_maps(rows: Sequence[Row], grid: Grid, metrics: Sequence[str]) -> bytes | None:
    """A heat map per metric and pair of crossed keys, with the other keys at the baseline."""
    crossed_keys = [keys for keys in combinations(grid, 2) if _find_row(rows, {key: grid[key][1] for key in keys})]
    if not crossed_keys:
        return None
    figure, panels = create_subplots(len(crossed_keys) * len(metrics), len(metrics), 2.6)
    for panel, ((x_key, y_key), metric) in zip(panels, product(crossed_keys, metrics), strict=True):
        x_values = _sort_values(grid[x_key])
        y_values = _sort_values(grid[y_key])
        means = [
            [_get_estimate(_find_row(rows, {x_key: x, y_key: y}), metric).mean for x in x_values] for y in y_values
        ]
        _draw_heat_map(panel, np.array(means), metric)
        _label_axis(panel.xaxis, x_key, x_values)
        _label_axis(panel.yaxis, y_key, y_values)
    return encode_png(figure)


def find_pareto_front(costs: np.ndarray) -> np.ndarray:
    """A mask (setting,) of the rows of `costs` (setting, metric) that no other row dominates."""
    excess_costs = costs[:, None] - costs[None]
    return ~np.any((excess_costs.min(-1) >= 0) & (excess_costs.max(-1) > 0), axis=1)


def _plot_trade_offs(rows: Sequence[Row], metrics: Sequence[str]) -> bytes | None:
    """A scatter plot per pair of metrics. Points are labelled by row number, and filled on the Pareto front."""
    complete_rows = {number: row for number, row in enumerate(rows, 1) if row.estimates.keys() >= set(metrics)}
    if len(metrics) < 2 or len(complete_rows) < 2:
        return None
    means = np.array([[row.estimates[metric].mean for metric in metrics] for row in complete_rows.values()])
    pareto_mask = find_pareto_front(means * [1 if METRICS[metric].lower_is_better else -1 for metric in metrics])
    index_pairs = list(combinations(range(len(metrics)), 2))
    figure, panels = create_subplots(len(index_pairs), 3, 3.2)
    for panel, (x_index, y_index) in zip(panels, index_pairs, strict=True):
        for row_number, point, is_optimal in zip(complete_rows, means[:, [x_index, y_index]], pareto_mask, strict=True):
            panel.plot(*point, "o", color=COLORS[row_number == 1], fillstyle="full" if is_optimal else "none")
            if is_optimal or len(complete_rows) <= MAX_ANNOTATED_POINT_COUNT:
                panel.annotate(str(row_number), point, (4, 3), textcoords="offset points", fontsize=8)
        panel.set(xlabel=METRICS[metrics[x_index]].heading, ylabel=METRICS[metrics[y_index]].heading)
        panel.margins(0.1)
        panel.grid(alpha=0.25)
    return encode_png(figure)


def render_plots(rows: Sequence[Row], grid: Grid) -> dict[str, bytes | None]:
    """The report's plots of the headline metrics, by name."""
    metrics = [metric for metric in list_measured_metrics(rows) if metric in HEADLINES]
    varied_grid = {key: values for key, values in grid.items() if len(values) > 1}
    if not (metrics and varied_grid):
        return {}
    return {
        "against_keys": _plot_against_keys(rows, varied_grid, metrics),
        "heat_maps": _plot_heat_maps(rows, varied_grid, metrics),
        "trade_offs": _plot_trade_offs(rows, metrics),
    }
