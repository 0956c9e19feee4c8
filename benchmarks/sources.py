"""Times the commands on plain embeddings, each in a new process, with its peak resident memory.

    python benchmarks/synthetic_collection.py million.npy
    python benchmarks/sources.py million.npy WORK_DIRECTORY [STEP...]

The steps run in order, and each needs the files of the earlier ones in WORK_DIRECTORY.
The true classes fill in the tables.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from results import save_table

from kshot_jax.data.label_tables import read_label_rows, write_table
from kshot_jax.io.formats.models import read_model_file
from kshot_jax.report.tables import Number, Table

LABEL_COUNT = 200


def list_commands(rows):
    return {
        "suggest": ["suggest", rows, "-n", LABEL_COUNT, "-o", "picks.csv"],
        "fit": ["fit", "picks.csv", "-o", "model.kshot", "--embeddings", rows],
        "suggest --model": ["suggest", rows, "--model", "model.kshot", "-o", "next.csv"],
        "audit": ["audit", "model.kshot", rows, "-o", "audit.csv"],
        "count": ["count", "model.kshot", rows, "-o", "counts.csv"],
        "count --audit": ["count", "model.kshot", rows, "--audit", "audit.csv", "-o", "counts.csv"],
        "predict": ["predict", "model.kshot", rows, "-o", "predictions.csv"],
    }


def measure_command(arguments, directory):
    """Return the wall time and the processor time in seconds, and the peak resident memory in GB."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "kshot_jax.cli", *map(str, arguments), "--force"]
    process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e9


def fill_table(path, labels):
    ids = [record.path for record in read_label_rows(path, print)]
    write_table(path, ["path", "label"], ([row_id, f"class {labels[int(row_id)]}"] for row_id in ids))


def run(path, directory, steps, is_shared):
    directory.mkdir(parents=True, exist_ok=True)
    labels = np.load(path.with_stem(f"{path.stem}-labels"))
    features = np.load(path, mmap_mode="r")
    commands = list_commands(path.resolve())
    rows = []
    for step in steps or commands:
        wall_time, cpu_time, peak_memory = measure_command(commands[step], directory)
        wall_cell = None if is_shared else Number(wall_time)
        rows.append([f"kshot {step}", wall_cell, Number(cpu_time), Number(peak_memory, ".2f")])
        if step in ("suggest", "audit"):
            fill_table(directory / commands[step][-1], labels)
    class_count = len(read_model_file(directory / "model.kshot").model.classes)
    caption = (
        f"The collection is a synthetic .npy file of {len(features):,} rows and {features.shape[1]:,} {features.dtype} "
        f"features ({features.nbytes / 1e9:.1f} GB). The model has the first {LABEL_COUNT} suggested rows, of "
        f"{class_count} classes. Each command is one run in a new process. Peak memory includes the mapped file. The "
        "targets are 8 GB for every command and 30 s for suggest. A wall time is omitted where other jobs were running."
    )
    columns = ["Command", "Wall time (s)", "Processor time (s)", "Peak memory (GB)"]
    table = Table("Commands on plain embeddings", caption, columns, rows)
    save_table(
        "sources", "plain-embeddings", table, merge_rows=True, command=f"python benchmarks/sources.py {path.name} work"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("steps", nargs="*", help=f"some of: {', '.join(list_commands(''))}")
    parser.add_argument("--shared", action="store_true", help="other jobs are running, so store no wall time")
    arguments = parser.parse_args()
    run(arguments.embeddings, arguments.directory, arguments.steps, arguments.shared)
