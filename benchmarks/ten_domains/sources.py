"""Fetches the domains' photos from their public repositories.

A source has `repository` (owner/name), `commit`, and `files`, which maps train/CLASS/NAME.jpg and test/CLASS/NAME.jpg
to paths in that repository. sources.json stores each class's paths as a format string followed by its arguments.
"""

import io
import json
import re
import subprocess
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from kshot_jax.errors import InputError
from kshot_jax.io.atomic import atomic_write

MAX_SHORTER_SIDE = 256


def run_git(directory, *arguments, stdin=None):
    result = subprocess.run(["git", "-C", directory, *arguments], input=stdin, capture_output=True)
    if result.returncode:
        raise InputError(f"git {arguments[0]} failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


def downscale_image(content):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    scale = min(MAX_SHORTER_SIDE / min(image.size), 1)
    return image.resize([round(side * scale) for side in image.size], Image.Resampling.LANCZOS)


def read_sources(directory):
    """Return the sources by domain: those in `directory`/DOMAIN/SOURCE.json if any exist, else the ten domains'."""
    if paths := sorted(directory.glob("*/SOURCE.json")):
        return {path.parent.name: json.loads(path.read_bytes()) for path in paths}
    sources = json.loads(Path(__file__).with_name("sources.json").read_bytes())
    for source in sources.values():
        source["files"] = {
            f"{class_directory}/{index:02}.jpg": template.format(argument)
            for class_directory, (template, *arguments) in source["photos"].items()
            for index, argument in enumerate(arguments)
        }
    return sources


def fetch_photos(source, output_directory, host):
    """Write the photos that are missing from `output_directory`, and return their count."""
    output_directory = output_directory.resolve()
    commit = source["commit"]
    if not re.fullmatch("[0-9a-f]{40}", commit):
        raise InputError(f"The commit of {output_directory.name} must be 40 hexadecimal digits, got {commit!r}.")
    for name in source["files"]:
        if not (output_directory / name).resolve().is_relative_to(output_directory):
            raise InputError(f"The files of {output_directory.name} must be inside its directory, got {name!r}.")
    missing = {name: path for name, path in source["files"].items() if not (output_directory / name).exists()}
    if not missing:
        return 0
    with tempfile.TemporaryDirectory() as clone:
        run_git(clone, "init")
        run_git(clone, "remote", "add", "origin", f"{host}/{source['repository']}")
        run_git(clone, "config", "fetch.negotiationAlgorithm", "noop")
        # Some repositories hold gigabytes, so only the listed blobs are fetched, in one request.
        run_git(clone, "fetch", "--depth=1", "--filter=blob:none", "origin", commit)
        blob_ids = run_git(clone, "rev-parse", *(f"{commit}:{path}" for path in missing.values()))
        run_git(clone, "fetch", "--filter=blob:none", "--stdin", "origin", stdin=blob_ids)
        for name, blob_id in zip(missing, blob_ids.decode().split(), strict=True):
            with atomic_write(output_directory / name) as file:
                downscale_image(run_git(clone, "cat-file", "blob", blob_id)).save(file, "JPEG", quality=90)
    return len(missing)
