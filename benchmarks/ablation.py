"""The rise in log loss when one mechanism of the default model is disabled and its stage is fitted again.

    python -m benchmarks.ablation [--steps 30]

The input flags are those of tools.fit_hyperparameters. Each mechanism is scored on fresh episodes of its stage, paired
with the full model.
"""

import argparse

import numpy as np

from benchmarks.results import save_table
from kshot_jax.discriminant.hyperparameters import PACKAGED_HYPERPARAMETERS
from kshot_jax.report.tables import Number, Table
from kshot_jax.runtime import configure_process
from tools.hyperparameter_fit import datasets
from tools.hyperparameter_fit.optimizer import compute_losses, minimize_loss, read_values, to_hyperparameters
from tools.hyperparameter_fit.stages import STAGES

DISABLED = -20.0
BATCH_COUNT = 30
MEANS_WEIGHT_SLOPES = [key for key in STAGES["examples"].initial_values if key.startswith("means_weight/")]
# For each stage, the coefficients that disable each of its mechanisms.
ABLATIONS = {
    "examples": {
        "Leave-one-out stacking": {"means_weight_spread": -6, "other_weights_spread": -6},
        "Task statistics in the prior of the means' weight": dict.fromkeys(MEANS_WEIGHT_SLOPES, 0),
        "The support's covariance": {"ridge": 12},
        "The cap on a feature's variance": {"variance_cap": 15},
        "Norms of means and queries": {"mean_norm_exponent": DISABLED, "query_norm_exponent": DISABLED},
        "Neighbours": {"neighbors_weight": DISABLED},
        "Discounting duplicates": {"duplicate_radius": DISABLED},
        "Suppressing outliers": {"outlier_radius": 8},
        "Averaging over the temperature": {"temperature_spread": DISABLED},
    },
    "tables": {"Coefficients for few features": dict.fromkeys(STAGES["tables"].initial_values, 0)},
    "names": {
        "Names": {"name_trust": DISABLED},
        "Inferring the names' scale": {"name_trust": 200, "name_scale_spread": DISABLED},
        "Subtracting the prior mean at the examples": {
            "name_own_correction": DISABLED,
            "name_cross_correction": DISABLED,
        },
    },
    "views": {
        "Further views": {"view_fraction": DISABLED, "view_scatter_scale": DISABLED, "means_weight/views.variance": 0}
    },
    "pool": {
        "The pool in the means": {"pool_max_count": DISABLED},
        "The pool in the covariance": {"pool_scatter_scale": DISABLED},
        "Matching clusters with classes": {"pool_match_inverse_temperature": DISABLED},
    },
    "prior": {
        "The learned prior": {"prior_trust": DISABLED},
        "Inferring the trust": {"prior_trust": 60},
        "The base classes' score": {"base_weight": DISABLED},
    },
    "networks": {
        "Allowing for a backbone trained on the base classes": dict.fromkeys(STAGES["networks"].initial_values, 0)
    },
}


def ablate_stage(name, feature_sets, step_count):
    packaged = read_values(PACKAGED_HYPERPARAMETERS)
    draw_batch = STAGES[name].build_sampler(feature_sets, to_hyperparameters(packaged))
    if draw_batch is None:
        return
    rng = np.random.default_rng(1)
    episodes = [episode for _ in range(BATCH_COUNT) for episode in draw_batch(rng)]

    def refit_and_score(overrides):
        free_keys = STAGES[name].initial_values.keys() - overrides.keys()
        values, _ = minimize_loss(packaged | overrides, free_keys, draw_batch, step_count, learning_rate=0.06)
        return compute_losses(values, episodes)

    full_losses = refit_and_score({})
    for title, overrides in ABLATIONS[name].items():
        rises = refit_and_score(overrides) - full_losses
        yield [title, name, Number(rises.mean(), "+.4f", 1.96 * rises.std() / len(rises) ** 0.5)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    datasets.add_dataset_arguments(parser)
    parser.add_argument("--steps", type=int, default=30, help="Adam steps after disabling a mechanism")
    parser.add_argument("--stages", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    arguments = parser.parse_args()
    configure_process()
    feature_sets = datasets.load_feature_sets(arguments)
    caption = "One mechanism is disabled, the rest of its stage is fitted again, and fresh episodes are scored."
    for stage_name in arguments.stages:
        rows = list(ablate_stage(stage_name, feature_sets, arguments.steps))
        table = Table("Ablations", caption, ["Disabled mechanism", "Stage", "Rise in log loss"], rows)
        save_table("classifier", "ablation", table, merge_rows=True)
