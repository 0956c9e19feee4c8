from kshot_jax.backbones.network import PACKAGED_NETWORK, load_network, save_network
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.io.archive import load_arrays


def test_packaged_network_keeps_the_fingerprint_that_saved_models_record():
    assert load_backbone("cifar100-cnn").fingerprint == "d73eed4e6d6a455cb57ffe4d"


def test_save_network_writes_the_keys_of_version_1(tmp_path):
    save_network(tmp_path / "network.npz", load_network(PACKAGED_NETWORK))
    arrays, header = load_arrays(tmp_path / "network.npz")
    expected_arrays, expected_header = load_arrays(PACKAGED_NETWORK)
    expected_header["architecture"].setdefault("residual", False)
    assert header == expected_header
    assert arrays.keys() == expected_arrays.keys()
