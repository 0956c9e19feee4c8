"""Time each `kshot` command as a whole process: python benchmarks/commands.py DIRECTORY [--backbone NAME]

DIRECTORY holds train/CLASS/ and test/CLASS/. The embeddings are cached first, so the times exclude the backbone's
forward pass, which benchmarks/photos.py measures.
"""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

from common import measure_peak_megabytes, time_call
from results import save_table

from kshot_jax.backbones.registry import DEFAULT_BACKBONE
from kshot_jax.report.tables import Number, Table


def run_command(working_directory, *arguments):
    """Run a command and return its peak memory in MB."""
    return measure_peak_megabytes([sys.executable, "-m", "kshot_jax.cli", *map(str, arguments)], cwd=working_directory)


def list_commands(train, test, backbone):
    image = min(test.glob("*/*"))
    yield ("--help",)
    yield "fit", train, "-o", "model.kshot", "--backbone", backbone
    yield "fit", train, "--unlabelled", test, "-o", "unlabelled.kshot", "--backbone", backbone
    if backbone == DEFAULT_BACKBONE:
        yield "fit", "--names", *sorted(path.name for path in train.iterdir()), "-o", "names.kshot"
    yield "info", "model.kshot"
    yield "predict", "model.kshot", test, "-o", "labels.csv"
    yield "evaluate", "model.kshot", test, "-o", "report.html"
    yield "suggest", test, "--model", "model.kshot", "-o", "suggestions.csv"
    yield "check", "model.kshot"
    yield "sort", "model.kshot", test, "-o", "sorted"
    yield "sort", "--undo", "sorted"
    yield "add", "model.kshot", "--label", image.parent.name, image
    yield "export", "model.kshot", "-o", "model.onnx"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    arguments = parser.parse_args()
    train = arguments.directory.resolve() / "train"
    test = arguments.directory.resolve() / "test"
    with tempfile.TemporaryDirectory() as working_directory:
        run_command(working_directory, "fit", train, "-o", "warm.kshot", "--backbone", arguments.backbone)
        run_command(working_directory, "evaluate", "warm.kshot", test)
        run_command(working_directory, "predict", "warm.kshot", test)
        rows = []
        for command in list_commands(train, test, arguments.backbone):
            seconds, megabytes = time_call(functools.partial(run_command, working_directory, *command))
            options = [word for word in command if word in ("--unlabelled", "--names", "--undo")]
            rows.append([f"`{' '.join([command[0], *options])}`", Number(seconds, ".2f"), Number(megabytes, ".0f")])
    caption = (
        f"Each command is a whole process, with the backbone `{arguments.backbone}`, {len(list(train.glob('*/*')))} "
        f"labelled photos and {len(list(test.glob('*/*')))} others. The embeddings are cached, so the times exclude "
        "the backbone's forward pass."
    )
    save_table("commands", "processes", Table("Commands", caption, ["Command", "Time (s)", "Memory (MB)"], rows))


if __name__ == "__main__":
    main()
