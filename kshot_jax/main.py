"""Runs an experiment.

    python -m kshot_jax.main --config=configs/NAME.py[:paper|:smoke] [--workdir=DIR] [--config.FIELD=VALUE ...]

NAME is general, multiset, nonlinear, bottleneck, calibration, oneshot, cifar_fs, resnet12 or finetune. The workdir
(default: runs/NAME) receives report.html, the results and the cached stages. --config.include=FILE.py adds your own
methods and priors. --dry_run prints every field; --distributed joins other processes.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from kshot_jax.errors import exit_on_error


def run_command(arguments: Sequence[str], sweep: Sequence[tuple[str, dict[str, object]]] = ()) -> None:
    """Run each of the config's variants at each labelled point of `sweep`, and print the summary."""
    from kshot_jax.experiment.analyses.catalogue import ANALYSES
    from kshot_jax.experiment.config.flags import parse_flags
    from kshot_jax.experiment.config.settings import validate_runs
    from kshot_jax.experiment.pipeline import run_experiment
    from kshot_jax.report.results import format_terminal_summary
    from kshot_jax.runtime import initialize_distributed

    flags = parse_flags(arguments)
    if sweep:
        flags.config.variants = tuple(
            (f"{label}; {point_label}".strip("; "), overrides | point)
            for label, overrides in flags.config.variants or [("", {})]
            for point_label, point in sweep
        )
    if flags.dry_run:
        validate_runs(flags.config, ANALYSES)
        print(flags.config.to_json(indent=1))
        return
    is_writer = initialize_distributed() if flags.distributed else True
    workdir = Path(flags.workdir or Path("runs") / flags.config.name).expanduser()
    results = run_experiment(flags.config, workdir)
    if is_writer:
        print(format_terminal_summary(results))
        print(f"\nWrote {workdir / 'report.html'}, with results.json, episodes.csv, tables/ and figures/ beside it.")


def main() -> None:
    """Run the command line."""
    if not sys.argv[1:] or {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        sys.exit(0 if sys.argv[1:] else 2)
    from kshot_jax.runtime import configure_process

    with exit_on_error():
        configure_process()
        run_command(sys.argv[1:])


if __name__ == "__main__":
    main()
