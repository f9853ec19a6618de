"""The plot of a comparison."""

import io
from collections.abc import Callable, Sequence

from crossmix_common.evaluation.metrics import Estimate


def draw_plot(
    labels: Sequence[str],
    tests: Sequence[str],
    metrics: Sequence[str],
    get_estimates: Callable[[str, str, str], Sequence[Estimate]],
) -> bytes:
    """Return a PNG with a panel for each metric and test set, and a row for each of `labels`.

    Args:
        get_estimates: From a label, a test set and a metric to each seed's estimate.
    """
    from matplotlib.figure import Figure

    size_inches = (2.5 + 3 * len(tests), len(metrics) * (1 + 0.28 * len(labels)))
    figure = Figure(figsize=size_inches, layout="constrained")
    panels = figure.subplots(len(metrics), len(tests), sharex=True, sharey=True, squeeze=False)
    for metric, row in zip(metrics, panels, strict=True):
        for test, panel in zip(tests, row, strict=True):
            for index, label in enumerate(labels):
                if not (estimates := get_estimates(label, test, metric)):
                    continue
                mean = Estimate.from_mean(estimates)
                panel.plot([e.value for e in estimates], [index] * len(estimates), "|", color="0.5", ms=9)
                panel.hlines(index, mean.low, mean.high, color="tab:blue")
                panel.plot(mean.value, index, "o", color="tab:blue")
            panel.set_title(f"{metric}, {test}", parse_math=False)
            panel.set_yticks(range(len(labels)), labels, parse_math=False)
            panel.set(xlim=(-0.02, 1.02), ylim=(len(labels) - 0.5, -0.5))
            panel.grid(color="0.9")
    figure.supxlabel("Mean, 95% interval over patients, and a grey mark for each seed", fontsize="small")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()
