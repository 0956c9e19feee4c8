import pytest

from kshot_jax.report import figures


@pytest.mark.parametrize("length", [5, 45, 200])
def test_plot_analysis_keeps_the_legend_inside_the_figure(length):
    series = [{"label": f"{index} {'W$' * length}"[:length], "x": [0, 1], "y": [index, 0]} for index in range(9)]
    figure = figures.plot_analysis({"series": series, "x": "x", "y": "y"})
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())


def test_plot_factors_draws_a_panel_for_each_factor_with_two_levels():
    labels = ("Decay: 1", "Decay: 2", "Classes: new", "Classes: base", "Alone: 1", "Plain")
    common = {"method": "a", "title": "a", "kind": "baseline", "shots": 1, "confidence": 0.5}
    records = [common | {"variant": label, "accuracy": index / 10} for index, label in enumerate(labels)]
    panels = figures.plot_factors(figures.group_by_factor(records)).axes
    assert [panel.get_xlabel() for panel in panels] == ["Decay", "Classes"]
    assert list(panels[1].lines[-1].get_ydata()) == pytest.approx([30, 20])
