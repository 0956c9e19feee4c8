"""The manual's plot of the ten domains."""

import numpy as np
from matplotlib.figure import Figure

from kshot_jax.report.figures import style_axes


def plot_accuracy_by_domain(path, domains, accuracy):
    """`accuracy[title][method]` is an array with one value for each domain."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, len(accuracy), sharex=True, sharey=True)
    order = np.argsort(next(iter(accuracy.values()))["kshot"])
    markers = {"kshot": "o", "ProKeR": "+", "Logistic regression": "x", "Names alone": "|"}
    for panel, (title, methods) in zip(panels, accuracy.items(), strict=True):
        style_axes(panel)
        for method, marker in markers.items():
            panel.plot(100 * methods[method][order], np.array(domains)[order], marker, label=method, markersize=8)
        panel.set(title=title, xlabel="Accuracy (%)")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=len(markers), frameon=False)
    figure.savefig(path, dpi=90)
