"""Fit the default model's hyperparameters on episodes of many domains, and rewrite the packaged file.

    python -m tools.fit_hyperparameters

Without --domains, it first downloads and embeds all its inputs. With --left-out DIRECTORY it also fits five more times,
each time from scratch and without a fifth of the domains, and writes DIRECTORY/DOMAIN.json for scoring that domain.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kshot_jax.discriminant.hyperparameters import PACKAGED_HYPERPARAMETERS
from kshot_jax.errors import exit_on_error
from kshot_jax.runtime import configure_process
from tools.hyperparameter_fit import datasets, post_hoc
from tools.hyperparameter_fit.optimizer import Values, minimize_loss, read_values, to_hyperparameters, write_values
from tools.hyperparameter_fit.stages import INITIAL_VALUES, STAGES

STAGE_NAMES = (*STAGES, "open_set", "draws")
_LEARNING_RATE = 0.06
_WARM_LEARNING_RATE = 0.02


def fit_stages(
    feature_sets: list[datasets.FeatureSet], stage_names: Sequence[str], step_count: int, warm_start: Values | None
) -> Values:
    """Fit the stages in order. A stage that is not named, or for which there is no data, keeps its starting values."""
    values = warm_start or INITIAL_VALUES
    learning_rate = _WARM_LEARNING_RATE if warm_start else _LEARNING_RATE
    for name, stage in STAGES.items():
        draw_batch = stage.build_sampler(feature_sets, to_hyperparameters(values)) if name in stage_names else None
        if draw_batch is None:
            print(f"  {name}: not fitted", flush=True)
            continue
        values, losses = minimize_loss(
            values, stage.initial_values, draw_batch, step_count * stage.step_factor, learning_rate, stage.error_weight
        )
        quarters = (f"{np.mean(part):.3f}" for part in np.array_split(losses, min(4, len(losses))))
        print(f"  {name}: loss by quarter {', '.join(quarters)}", flush=True)
    hyperparameters = to_hyperparameters(values)
    if "open_set" in stage_names:
        values = values | post_hoc.fit_open_set(feature_sets, hyperparameters, max(8 * step_count, 40))
    if "draws" in stage_names:
        values = values | post_hoc.fit_logit_variance(feature_sets, hyperparameters)
    return values


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    datasets.add_dataset_arguments(parser)
    parser.add_argument("--steps", type=int, default=160, help="Adam steps per stage; the first takes twice as many")
    parser.add_argument("--stages", nargs="+", choices=STAGE_NAMES, default=STAGE_NAMES, help="the stages to fit")
    parser.add_argument("--warm-start", action="store_true", help="start the main fit from the packaged values")
    parser.add_argument("--output", type=Path, default=PACKAGED_HYPERPARAMETERS)
    parser.add_argument("--no-main-fit", action="store_true", help="run only the fits of --left-out")
    parser.add_argument("--left-out", type=Path, metavar="DIRECTORY")
    arguments = parser.parse_args(argv)
    feature_sets = datasets.load_feature_sets(arguments)
    warm_start = read_values(PACKAGED_HYPERPARAMETERS) if arguments.warm_start else None
    if not arguments.no_main_fit:
        print("All domains", flush=True)
        write_values(arguments.output, fit_stages(feature_sets, arguments.stages, arguments.steps, warm_start))
    folds = datasets.assign_folds(feature_sets)
    # The left-out benchmarks use no learned prior.
    stage_names = [name for name in arguments.stages if name not in ("prior", "networks")]
    for fold in range(datasets.FOLD_COUNT if arguments.left_out else 0):
        left_out = [domain for domain in folds if folds[domain] == fold]
        print(f"Without {', '.join(left_out)}", flush=True)
        values = fit_stages([s for s in feature_sets if s.domain not in left_out], stage_names, arguments.steps, None)
        for domain in left_out:
            write_values(arguments.left_out / f"{domain}.json", values)


if __name__ == "__main__":
    configure_process()
    with exit_on_error():
        main()
