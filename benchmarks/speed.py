"""Times each job beside its baseline, in one run and at equal accuracy. Needs Linux and pip install '.[peers]'.

python benchmarks/speed.py [JOB ...] [--embeddings FILE.npz]

Each job runs in a fresh process. Ours uses all cores, and JAX's default settings unless it is a command's job; "cold"
includes compilation. Each baseline gets the fastest of its settings that meets the same tolerance. A slow baseline
runs a sample, and its time is scaled up.
"""

import argparse
import importlib
import multiprocessing
import sys
from pathlib import Path

from common import print_table_header
from jobs.measure import COLUMNS, RESULT_ROWS
from results import save_table

from kshot_jax.data.embeddings import PACKAGED_FEATURES, load_embeddings
from kshot_jax.data.splits import split_classes
from kshot_jax.report.tables import Table

JOBS = sorted(
    path.stem for path in Path(__file__).with_name("jobs").glob("*.py") if "\ndef run(" in path.read_text("utf-8")
)


def run_job(job, embeddings):
    """Run one job and store its table. The module's docstring gives the title and, after a blank line, the caption."""
    data = load_embeddings(embeddings)
    split = split_classes("default", data.class_names, 0, data.trained_classes)
    module = importlib.import_module(f"jobs.{job}")
    module.run(data.select_classes(split.base, "train"), data.select_classes(split.new))
    title, _, caption = module.__doc__.partition("\n\n")
    command = f"python benchmarks/speed.py {job}"
    if embeddings != PACKAGED_FEATURES:
        command += f" --embeddings {Path(embeddings).name}"
    if RESULT_ROWS:
        table = Table(title.strip().rstrip("."), " ".join(caption.split()), COLUMNS, RESULT_ROWS)
        save_table(f"speed-{job}", job, table, command=command)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--embeddings", default=PACKAGED_FEATURES)
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"there is no job '{unknown.pop()}'")
    print_table_header(*COLUMNS)
    failed = False
    for name in arguments.jobs:
        process = multiprocessing.get_context("spawn").Process(target=run_job, args=(name, arguments.embeddings))
        process.start()
        process.join()
        failed |= process.exitcode != 0
    sys.exit(failed)
