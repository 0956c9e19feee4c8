import json

import numpy as np
import pytest

from kshot_jax.data.embeddings import load_embeddings
from kshot_jax.discriminant.hyperparameters import PACKAGED_HYPERPARAMETERS, load_hyperparameters
from tools import fit_hyperparameters
from tools.hyperparameter_fit import datasets, inputs, stages


@pytest.fixture
def domains_path(tmp_path):
    """A feature file of two domains, with class vectors and two views."""
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(12), 4)
    arrays = {}
    for domain in ("first", "second"):
        means = rng.normal(size=(12, 64))
        arrays |= {
            f"{domain}/features/train_x": means[y, None] + 2 * rng.normal(size=(48, 2, 64)),
            f"{domain}/features/test_x": means[y] + 2 * rng.normal(size=(48, 64)),
            f"{domain}/features/class_vectors": means,
            f"{domain}/train_y": y,
            f"{domain}/test_y": y,
        }
    np.savez(tmp_path / "domains.npz", **arrays)
    return tmp_path / "domains.npz"


def test_main_changes_only_the_requested_stages(domains_path, tmp_path):
    output = tmp_path / "fitted.json"
    flags = ["--steps", "2", "--warm-start", "--stages", "views", "open_set", "draws"]
    fit_hyperparameters.main([*flags, "--domains", str(domains_path), "--output", str(output)])
    load_hyperparameters(output)
    fitted, packaged = (json.loads(path.read_bytes()) for path in (output, PACKAGED_HYPERPARAMETERS))
    assert {name for name in fitted if fitted[name] != packaged[name]} == {
        *("view_fraction", "view_scatter_scale", "means_weight"),
        *("novel_class_odds", "unrelated_odds", "unknown_threshold", "logit_variance_scale"),
    }


def test_stages_fit_each_coefficient_once():
    post_hoc = ("novel_class_odds", "unrelated_odds", "unknown_threshold", "logit_variance_scale")
    expected = [key for key in stages.KEYS if not key.startswith(post_hoc)]
    assert sorted(key for stage in stages.STAGES.values() for key in stage.initial_values) == sorted(expected)


def test_stage_samplers_draw_finite_episodes(domains_path):
    large = datasets.load_large(datasets.PACKAGED_FEATURES)
    feature_sets = [*datasets.load_domains(domains_path), *datasets.load_tables(), large]
    for name, stage in stages.STAGES.items():
        if name not in ("prior", "networks"):  # These learn priors first, which is slow.
            episodes = stage.build_sampler(feature_sets, load_hyperparameters())(np.random.default_rng(0))
            assert np.isfinite([episode.data.x.sum() for episode in episodes]).all(), name


def test_embed_banking77_writes_an_embeddings_file(tmp_path, monkeypatch):
    monkeypatch.setattr(
        inputs, "embed_sentences", lambda texts: np.array([[len(text), text.count(" ")] for text in texts])
    )
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text('text,category\n"Lost, or stolen",lost_card\nFee?,fee\n')
    inputs.embed_banking77(tmp_path, tmp_path / "banking77.npz")
    data = load_embeddings(tmp_path / "banking77.npz")
    assert data.class_names == ("fee", "lost_card")
    assert data.x.tolist() == [[4, 0], [15, 2]] * 2
    assert data.class_vectors.tolist() == [[3, 0], [9, 1]]
