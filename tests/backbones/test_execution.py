from types import SimpleNamespace

import numpy as np
import pytest

import kshot_jax as ks
from kshot_jax.backbones import execution


@pytest.fixture
def simulate_accelerator(monkeypatch):
    monkeypatch.delenv("KSHOT_PRECISION", raising=False)
    monkeypatch.setattr(execution, "is_cpu_backend", lambda: False)
    monkeypatch.setattr("kshot_jax.parallel.is_cpu_backend", lambda: False)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"compute_capability": "7.0"}, "float32"),
        ({"compute_capability": "7.5"}, "float32"),
        ({"compute_capability": "8.0"}, "bfloat16"),
        ({"compute_capability": "12.0"}, "bfloat16"),
        ({}, "bfloat16"),  # A TPU.
    ],
)
def test_select_precision_follows_compute_capability(simulate_accelerator, monkeypatch, attributes, expected):
    monkeypatch.setattr("jax.local_devices", lambda: [SimpleNamespace(**attributes)])
    assert execution.select_precision() == expected


def test_select_precision_validates_environment_variable(monkeypatch):
    monkeypatch.setenv("KSHOT_PRECISION", "bfloat16")
    assert execution.select_precision() == "bfloat16"
    monkeypatch.setenv("KSHOT_PRECISION", "half")
    with pytest.raises(ks.InputError, match="KSHOT_PRECISION.*got 'half'"):
        execution.select_precision()


def test_batch_runner_compiles_few_batch_sizes_on_accelerator(simulate_accelerator):
    traced_sizes = set()

    def scale_batch(_, params, batch):
        traced_sizes.add(len(batch))
        return params["factor"] * batch

    runner = execution.BatchRunner(scale_batch, None, {"factor": np.float32(2)})
    for count in (*range(1, 40), 127, 129, 300, 512):
        np.testing.assert_array_equal(runner(np.arange(count, dtype=np.float32)), 2 * np.arange(count))
    assert traced_sizes == {1, 16, 128}
