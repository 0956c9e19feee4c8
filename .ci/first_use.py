"""Runs the main job, the manual's examples and the photo commands from an installed copy, with empty caches."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

import kshot_jax

CHECKOUT = Path(__file__).resolve().parents[1]

assert CHECKOUT not in Path(kshot_jax.__file__).parents, "this is the checkout, not an installed copy"
for module in ("torch", "tensorflow", "tensorflow_datasets", "pi_heif", "pillow_heif"):
    assert not importlib.util.find_spec(module), f"the default install includes {module}"

subprocess.run([sys.executable, "-m", "kshot_jax.main", "--config=configs/multiset.py:smoke"], check=True)
assert "<img" in Path("runs/multiset-smoke/report.html").read_text(encoding="utf-8")

for page in ("README.md", "docs/python.md"):
    exec("\n".join(re.findall(r"```python\n(.*?)```", (CHECKOUT / page).read_text(encoding="utf-8"), re.S)), {})

gradients = {"linear": Image.linear_gradient("L"), "radial": Image.radial_gradient("L")}
for name, image in gradients.items():
    Path("photos", name).mkdir(parents=True)
    for angle in (0, 5, 10):
        image.rotate(angle).save(f"photos/{name}/{angle}.jpg")
    image.rotate(7).save(f"{name}.png")
# The backbone is downloaded from the hub.
subprocess.run(["kshot", "fit", "photos", "-o", "shop.kshot", "--backbone", "facebook/dinov2-small"], check=True)
subprocess.run(["kshot", "predict", "shop.kshot", "linear.png", "radial.png", "-o", "out.json"], check=True)
assert [record["label"] for record in json.loads(Path("out.json").read_text())] == list(gradients)
