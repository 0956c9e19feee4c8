import numpy as np

from kshot_jax.collection.search import load_search_hyperparameters
from tools import fit_search_hyperparameters as tool


def test_main_fits_each_fold_without_its_collection(monkeypatch, tmp_path):
    monkeypatch.setattr(tool, "CUT_SIZES", (40,))
    rng = np.random.default_rng(0)
    y = np.arange(60) % 4
    means = rng.normal(size=(4, 8))
    x = means[y] + 0.5 * rng.normal(size=(60, 8))
    collections = {"matching": means, "negated": -means}
    arrays = {
        f"{name}/{key}": value
        for name, vectors in collections.items()
        for key, value in {"x": x, "y": y, "class_vectors": vectors}.items()
    }
    np.savez(tmp_path / "collections.npz", **arrays)
    tool.main([str(tmp_path / "collections.npz"), f"--output={tmp_path / 'all.json'}", f"--left-out={tmp_path}"])
    # Fitted on the other collection alone, a fold trusts the text only if that one's class vectors match.
    folds = {name: load_search_hyperparameters(tmp_path / f"{name}.json") for name in collections}
    assert sum(folds["negated"].text_weights[:3]) > 0 > sum(folds["matching"].text_weights[:3])
