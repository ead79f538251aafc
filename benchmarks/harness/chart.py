"""Ratios to peers as a chart."""

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure as Canvas

from benchmarks.harness.figure import MeasurementError, interval
from benchmarks.harness.table import rounded

_MET, _MISSED = "#2a7ab0", "#d9822b"


def write(path, figures):
    if not figures:
        raise MeasurementError("there is nothing to chart")
    canvas = Canvas(figsize=(9, 1.1 + 0.36 * len(figures)), layout="constrained")
    axes = canvas.subplots()
    for row, figure in enumerate(figures):
        low, high = interval(figure.samples) or (figure.value,) * 2
        axes.barh(row, figure.value - 1, 0.6, left=1, color=_MISSED if figure.is_missed else _MET)
        axes.plot([low, high], [row, row], color="black", linewidth=1)
        if figure.at_least is not None:
            axes.plot(figure.at_least, row, "D", color="white", markeredgecolor="black")
        end = max(high, figure.at_least or 1)
        axes.text(1.12 * end, row, f"{rounded(figure.value)}×", verticalalignment="center")
    axes.set_xscale("log")
    axes.set_xlim(right=2 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set_yticks(range(len(figures)), [figure.what for figure in figures])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("median, 95% interval and target (◇)")
    # With text as text and no date, the file changes only where the figures do.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        canvas.savefig(path, metadata={"Date": None, "Creator": None})
