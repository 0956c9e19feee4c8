import jax
import numpy as np

import kshot_jax as ks
from kshot_jax.backbones.cnn import Architecture, Cnn
from kshot_jax.backbones.network import Network
from kshot_jax.data.dataset import Dataset
from kshot_jax.experiment.stages.finetune import finetune_network


def test_finetune_network_improves_accuracy_on_new_classes():
    rng = np.random.default_rng(0)
    y = np.arange(400) % 20
    # The red and green channels identify the class; the blue channel is noise with a larger variance.
    colors = np.column_stack([rng.uniform(100, 156, (20, 2))[y], rng.uniform(0, 255, 400)])
    pixels = np.broadcast_to(colors[:, None, None], (400, 4, 4, 3)).astype(np.uint8)
    data = Dataset(pixels, y, np.zeros(400, bool), tuple(map(str, range(20))), "")
    base = data.select_classes(np.arange(15))
    new = data.select_classes(np.arange(15, 20))
    architecture = Architecture(((8,),), (8,))
    params = jax.jit(Cnn(architecture, 15).init)(jax.random.key(0), pixels[:1])["params"]
    initial = Network(architecture, params, base.class_names, 4)

    def compute_accuracy(network):
        x = network.embed(new.x)
        return ks.KShotClassifier().fit(x[:5], new.y[:5]).score(x[5:], new.y[5:])

    assert compute_accuracy(finetune_network(initial, base, 100, 0.02, 0)) > compute_accuracy(initial) + 0.2
