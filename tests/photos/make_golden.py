"""Record the golden predictions of a photo model: python tests/photos/make_golden.py"""

import json
from pathlib import Path

import numpy as np

import kshot_jax as ks

GOLDEN_PATH = Path(__file__).parents[1] / "fixtures/golden-photo-predictions.json"


def make_image(class_index, seed):
    """Return noisy stripes whose colour and angle are close to those of the neighbouring classes."""
    rng = np.random.default_rng([class_index, seed])
    rows, columns = np.mgrid[:32, :32]
    angle = 0.3 * class_index + rng.normal(0, 0.15)
    wave = np.sin(0.7 * (rows * np.cos(angle) + columns * np.sin(angle)) + rng.uniform(0, 6))
    color = np.array([100 + 15 * class_index, 120, 160 - 15 * class_index]) + rng.normal(0, 15, 3)
    return (color + 50 * wave[..., None] + rng.normal(0, 6, (32, 32, 3))).clip(0, 255).astype(np.uint8)


def compute_predictions():
    """Predict four classes with models of the first three, without and with unlabelled images."""
    examples = {f"class {index}": [make_image(index, seed) for seed in range(3)] for index in range(3)}
    queries = [make_image(index, seed) for index in range(4) for seed in (3, 4)]
    results = {}
    for name, unlabelled in {"supervised": None, "semi-supervised": queries}.items():
        model = ks.fit_photos(examples, backbone="cifar100-cnn", unlabelled=unlabelled)
        records = ks.predict_photos(model, queries)
        results[name] = [[*record["probabilities"].values(), record["familiarity"]] for record in records]
    return results


if __name__ == "__main__":
    GOLDEN_PATH.write_text(json.dumps(compute_predictions()) + "\n")
