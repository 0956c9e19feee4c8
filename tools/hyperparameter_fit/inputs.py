"""Downloads and embeds the fitter's inputs. Each step is skipped if its output exists."""

import csv
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pooch

from kshot_jax.array_ops import l2_normalize
from kshot_jax.backbones.checkpoint import Checkpoint
from kshot_jax.backbones.tokenizer import load_tokenizer
from kshot_jax.io.archive import save_arrays

_ROOT = Path(__file__).parents[2]
_BANKING77_URL = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
_OMNIGLOT_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
_TEXT_ENCODER = "Xenova/all-MiniLM-L6-v2"  # An ONNX export of sentence-transformers/all-MiniLM-L6-v2.
_SENTENCES_PER_CLASS = {"train": 30, "test": 14}


def embed_sentences(sentences: Sequence[str]) -> np.ndarray:
    """Return all-MiniLM-L6-v2's embeddings: the unit-norm mean of its token vectors."""
    import onnxruntime

    checkpoint = Checkpoint(_TEXT_ENCODER)
    tokenize = load_tokenizer(checkpoint, 128)
    session = onnxruntime.InferenceSession(checkpoint.fetch_file("onnx/model.onnx"))
    embeddings = []
    for sentence in sentences:
        ids = np.trim_zeros(np.array(tokenize(sentence), np.int64))[None]  # The padding token's id is zero.
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        embeddings.append(session.run(None, inputs)[0][0].mean(axis=0))
    return l2_normalize(np.array(embeddings))


def embed_banking77(directory: Path, output: Path) -> None:
    """Write an embeddings file from Banking77's `train.csv` and `test.csv` in `directory`."""
    arrays = {}
    for split, limit in _SENTENCES_PER_CLASS.items():
        with (directory / f"{split}.csv").open(encoding="utf-8", newline="") as file:
            records = list(csv.DictReader(file))
        names = sorted({record["category"] for record in records})
        groups = [[record["text"] for record in records if record["category"] == name][:limit] for name in names]
        arrays[f"{split}_x"] = embed_sentences([sentence for group in groups for sentence in group])
        arrays[f"{split}_y"] = np.repeat(np.arange(len(names)), [len(group) for group in groups])
    vectors = embed_sentences([name.replace("_", " ") for name in names])
    save_arrays(output, arrays | {"class_names": np.array(names), "class_vectors": vectors})


def _run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], cwd=_ROOT, check=True)


def build_inputs(directory: Path) -> dict[str, list[Path] | Path]:
    """Build all inputs in `directory`, and return the value of each input flag."""
    directory = directory.resolve()
    domains = directory / "domains.npz"
    if not domains.exists():
        _run_python("benchmarks/domains.py", "fetch", directory / "domains")
        _run_python("benchmarks/domains.py", "embed", directory / "domains", domains)

    # Two small networks add the shift from the classes that a network was trained on to novel ones.
    cifar = {name: directory / f"cifar_fs-{name}" / "features.npz" for name in ("dinov2", "quick", "brief")}
    for name, path in cifar.items():
        if not path.exists():
            _run_python("-m", "kshot_jax.main", f"--config=configs/cifar_fs.py:{name}", f"--workdir={path.parent}")

    banking77 = directory / "banking77.npz"
    if not banking77.exists():
        for split in _SENTENCES_PER_CLASS:
            pooch.retrieve(f"{_BANKING77_URL}/{split}.csv", None, f"{split}.csv", directory / "banking77")
        embed_banking77(directory / "banking77", banking77)

    archive = "images_background.zip"
    pooch.retrieve(f"{_OMNIGLOT_URL}/{archive}", None, archive, directory, pooch.Unzip(extract_dir="omniglot"))
    return {
        "domains": [domains],
        "embeddings": [cifar["dinov2"], banking77],
        "networks": [cifar["quick"], cifar["brief"]],
        "omniglot": directory / "omniglot",
    }
