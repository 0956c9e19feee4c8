"""Compares photo prediction with ONNX Runtime and transformers (pip install '.[peers]').

python benchmarks/photos.py speed DIRECTORY       DIRECTORY contains train/CLASS/ and test/CLASS/
python benchmarks/photos.py exactness DIRECTORY   the largest difference from transformers, for each checkpoint

`speed` omits transformers if it is not installed.
"""

import argparse
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import onnxruntime
from common import print_table_header, print_table_row, time_call
from PIL import Image
from results import save_table

import kshot_jax as ks
from kshot_jax.backbones import ensemble
from kshot_jax.backbones.execution import select_precision
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.data.views import extract_view
from kshot_jax.photos.jaxpr_to_onnx import convert_to_onnx
from kshot_jax.report.tables import Number, Table
from kshot_jax.runtime import configure_process

CHECKPOINTS = (*ensemble.CHECKPOINTS, "google/siglip-base-patch16-224", "facebook/dinov2-with-registers-small")


def load_onnx_network(backbone, batch_size):
    input_type = jax.ShapeDtypeStruct((batch_size, 224, 224, 3), np.float32)
    graph = convert_to_onnx(lambda pixels: [backbone.apply(pixels)], "pixels", input_type, ["features"])
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return lambda pixels: session.run(None, {"pixels": pixels})[0]


def load_torch_network(precision, _batch_size):
    import torch
    import transformers

    tower = transformers.SiglipVisionModel.from_pretrained(CHECKPOINTS[0], dtype=getattr(torch, precision))

    @torch.inference_mode()
    def embed_pixels(pixels):
        normalized = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
        return tower(normalized.to(tower.dtype)).pooler_output.float().numpy()

    return embed_pixels


def embed_with_baseline(network, batch_size, paths):
    """Decode JPEGs at a reduced size in threads while the network runs, as kshot does."""

    def read_pixels(path):
        image = Image.open(path)
        image.draft("RGB", (314, 314))
        return np.float32(image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [network(np.stack(batch)) for batch in itertools.batched(pool.map(read_pixels, paths), batch_size)]


def select_fastest_batch_size(load_network, paths):
    """Return `embed_with_baseline` bound to the faster of two batch sizes."""
    jobs = [functools.partial(embed_with_baseline, load_network(size), size) for size in (1, 4)]
    return min(jobs, key=lambda job: time_call(functools.partial(job, paths), 2)[0])


def predict_uncached(model, paths):
    return ks.predict_photos(model, [path.read_bytes() for path in paths])


def write_large_copies(paths, output_directory):
    """Write 12-megapixel JPEGs, with noise so that they have a camera's file size."""
    noise = np.random.default_rng(0).integers(-5, 6, (3000, 4000, 1), np.int16)
    for index, path in enumerate(paths):
        pixels = (Image.open(path).resize((4000, 3000), Image.Resampling.BILINEAR) + noise).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(output_directory / f"{index}.jpg", quality=92)
    return sorted(output_directory.glob("*.jpg"))


def measure_speed(directory, temporary_directory):
    small_paths = sorted(directory.glob("test/*/*"))[:8]
    large_paths = write_large_copies(small_paths[:4], temporary_directory)
    workloads = {"Small photos": small_paths, "12-megapixel JPEGs": large_paths * 2}
    model_path = temporary_directory / "model.kshot"
    ks.save_model(ks.fit_photos(directory / "train"), model_path)
    backbone = load_backbone(ensemble.NAME, "float32")
    jobs = {}
    baselines = {"ONNX Runtime, the same networks": functools.partial(load_onnx_network, backbone)}
    for precision in sorted({"float32", select_precision()}):
        jobs[f"kshot, {precision}"] = functools.partial(predict_uncached, ks.load_model(model_path))
        with mock.patch.dict(os.environ, KSHOT_PRECISION=precision):  # A model keeps the backbone of its first call.
            jobs[f"kshot, {precision}"](small_paths[:4])
        if importlib.util.find_spec("transformers"):
            baselines[f"transformers, SigLIP 2 alone, {precision}"] = functools.partial(load_torch_network, precision)
    jobs |= {title: select_fastest_batch_size(load, small_paths[:4]) for title, load in baselines.items()}
    jobs["DINOv2 and color alone"] = lambda paths: ks.embed(map(Path.read_bytes, paths), backbone.members[1])
    # The jobs are interleaved, so that a drift in the machine's speed affects them equally.
    rounds = [
        [
            [len(paths) / time_call(functools.partial(job, paths))[0] for job in jobs.values()]
            for paths in workloads.values()
        ]
        for _ in range(3)
    ]
    rows = [
        [title, *(Number(rate, ".1f") for rate in rates)]
        for title, rates in zip(jobs, np.max(rounds, axis=0).T, strict=True)
    ]
    for path in large_paths:  # Trailing bytes make a file new to the embedding cache.
        path.write_bytes(path.read_bytes() + os.urandom(8))
    command = [sys.executable, "-m", "kshot_jax.cli", "predict", model_path]
    seconds, _ = time_call(lambda: subprocess.run([*command, large_paths.pop()], capture_output=True, check=True), 3)
    caption = (
        "Photos per second with the default backbone, as the best of 3 interleaved rounds of 8 photos. kshot's time "
        "includes the classifier; the baselines stop at the features. ONNX Runtime runs kshot's export of them. "
        f"`kshot predict` of one new 12-megapixel photo takes {seconds:.1f} s as a whole process."
    )
    save_table("cascade", "encoders", Table("Exact embedding", caption, ["Method", *workloads], rows))


def measure_exactness(directory, _temporary_directory):
    """Both implementations receive the same pixels and the same text."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    images = [Image.open(path).convert("RGB") for path in sorted(directory.glob("test/*/*"))[:2]]
    texts = ["zielona herbata"]
    print_table_header("Checkpoint", "Image features", "Text features")
    for name in CHECKPOINTS:
        backbone = load_backbone(name)
        reference = transformers.AutoModel.from_pretrained(name)
        processor = transformers.SiglipImageProcessorPil if backbone.embed_names else transformers.BitImageProcessorPil
        pixels = np.stack([extract_view(image, backbone.preprocessing) for image in images])
        inputs = processor.from_pretrained(name)(list(pixels), do_resize=False, return_tensors="pt")
        pairs = [(backbone.features(pixels), getattr(reference, "vision_model", reference)(**inputs))]
        if backbone.embed_names:
            tokens = transformers.AutoTokenizer.from_pretrained(name)(texts, padding="max_length", max_length=64)
            pairs.append((backbone.embed_names(texts), reference.text_model(torch.tensor(tokens.input_ids))))
        errors = [np.abs(actual - expected.pooler_output.numpy()).max() for actual, expected in pairs]
        print_table_row(name, *(f"{error:.0e}" for error in errors))


def main():
    commands = {"speed": measure_speed, "exactness": measure_exactness}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    configure_process()
    with tempfile.TemporaryDirectory() as temporary_directory:
        commands[arguments.command](arguments.directory, Path(temporary_directory))


if __name__ == "__main__":
    main()
