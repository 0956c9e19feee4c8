"""Times Table 3.1's CNN against PyTorch in channels-last, both with the same allocator settings."""

import dataclasses
import functools

import numpy as np
import torch
from common import time_call
from torch import nn

from jobs.measure import measure_job, print_result
from kshot_jax.backbones.cnn import ARCHITECTURES
from kshot_jax.backbones.network import PACKAGED_NETWORK, load_network
from kshot_jax.backbones.recipes import RECIPES
from kshot_jax.backbones.training import train_network
from kshot_jax.data.dataset import Dataset
from kshot_jax.runtime import configure_process

IMAGE_COUNT = 5120
ARCHITECTURE = ARCHITECTURES["thesis"]


def build_torch_network(batch_norm):
    layers = []
    width = 3
    for block in ARCHITECTURE.blocks:
        for index, outputs in enumerate(block):
            layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=not batch_norm)]
            if index == len(block) - 1:
                layers.append(nn.MaxPool2d(2))
            if batch_norm:
                layers.append(nn.BatchNorm2d(outputs))
            layers.append(nn.ELU(inplace=True))
            width = outputs
    layers.append(nn.Flatten())
    width *= 4
    for outputs in ARCHITECTURE.dense_widths:
        layers += [nn.Dropout(0.1), nn.Linear(width, outputs), nn.ELU()]
        width = outputs
    return nn.Sequential(*layers, nn.Linear(width, 80)).to(memory_format=torch.channels_last)


def as_tensor(pixels):
    return (torch.from_numpy(pixels).permute(0, 3, 1, 2) - 127.5) / 64


def train_with_torch(data, batch):
    network = build_torch_network(batch_norm=True)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    for start in range(0, IMAGE_COUNT, batch):
        optimizer.zero_grad()
        logits = network(as_tensor(data.x[start : start + batch]))
        nn.functional.cross_entropy(logits, torch.from_numpy(data.y[start : start + batch])).backward()
        optimizer.step()


@torch.inference_mode()
def embed_with_torch(network, pixels, batch):
    return np.concatenate([network(as_tensor(pixels[start : start + batch])) for start in range(0, IMAGE_COUNT, batch)])


def convert_to_torch(trained):
    network = build_torch_network(batch_norm=False)[:-1].eval()
    layers = [layer for layer in network if hasattr(layer, "weight")]
    for layer, name in zip(layers, sorted(set(trained.params) - {"head"}), strict=True):
        kernel = trained.params[name]["kernel"]
        if name == "dense0":  # PyTorch flattens the channels first.
            kernel = kernel.reshape(4, -1, kernel.shape[1]).swapaxes(0, 1).reshape(kernel.shape)
        kernel = kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
        layer.load_state_dict({"weight": torch.tensor(kernel), "bias": torch.tensor(trained.params[name]["bias"])})
    return network


def run(base, new):
    configure_process()  # Before any thread has allocated, as in a command.
    rng = np.random.default_rng(0)
    trained = load_network(PACKAGED_NETWORK)
    pixels = rng.integers(256, size=(IMAGE_COUNT, 32, 32, 3), dtype=np.uint8)
    names = tuple(map(str, range(80)))
    data = Dataset(pixels, rng.integers(80, size=IMAGE_COUNT), np.zeros(IMAGE_COUNT, bool), names, "")
    training, batch = min((time_call(functools.partial(train_with_torch, data, b))[0], b) for b in (64, 128))
    for optimizer in ("adam", "muon"):
        recipe = dataclasses.replace(RECIPES["fast"], epochs=1, optimizer=optimizer)
        measurement = measure_job(functools.partial(train_network, data, ARCHITECTURE, recipe, 0))
        job = f"CNN training, {IMAGE_COUNT:,} images, {optimizer.title()}"
        print_result(job, f"PyTorch, Adam, batch {batch} (2)", training, measurement, "the same layers")
    baseline = functools.partial(embed_with_torch, convert_to_torch(trained), pixels)
    (embedding, expected), batch = min(
        ((time_call(functools.partial(baseline, b), 2), b) for b in (16, 64)), key=lambda r: r[0][0]
    )
    measurement = measure_job(functools.partial(trained.embed, pixels), 2)
    error = np.linalg.norm(measurement.result - expected) / np.linalg.norm(expected)
    print_result(
        f"CNN embedding, {IMAGE_COUNT:,} images",
        f"PyTorch, batch {batch} (2)",
        embedding,
        measurement,
        f"error {error:.0e}",
    )
    assert error < 1e-4
