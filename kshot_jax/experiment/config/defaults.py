"""Every config field, with its default. A config file lists only its differences."""

from collections.abc import Mapping

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from kshot_jax.errors import InputError

PACKAGED_SOURCE = "cifar100-features"
GAUSSIANS = ("gauss_iso", "gauss_map", "student_t")
LAPLACES = ("laplace_iso", "laplace_diag")
SMALL_MIXTURES = tuple(f"gmm{count}_{kind}" for count in (1, 3, 10) for kind in ("iso", "diag", "full"))

# Section 3.2.1 does not give the strength of its weight decay. The recipe's default of 0.1 has little effect.
THESIS_NETWORK = {"data.source": "cifar100", "network.recipe": "thesis", "network.weight_decay": 1.0}
# The thesis's protocol: 50 splits, and 20 sets of classes with 5 restarts each.
PAPER = {"concept.splits": 50, "kshot.episodes": 100, "kshot.restarts": 5}
CIFAR_FS = {
    "data.source": "cifar100",
    "data.split": "cifar_fs",
    "network.mirror": True,
    "network.use_test_images": True,
    "concept.priors": ("gauss_iso", "student_t"),
    "kshot.shots": (1, 5),
    "kshot.queries": 15,
    "kshot.from_test": False,
    "kshot.episodes": 2000,
    "kshot.methods": (
        *("learned", "no_prior", "cosine_nn", "class_mean"),
        *("logreg_default", "logreg_tuned", "logreg_temperature"),
    ),
    "sampling.priors": (),
}
GAUSSIANS_AT_MAP = tuple(f"{name}/map" for name in GAUSSIANS)
SMOKE = {
    "smoke": True,
    "data.per_class": 30,
    "multiset.variance": 0.04,
    "concept.priors": ("gauss_iso", "student_t"),
    "concept.splits": 1,
    "kshot.priors": (),
    "kshot.shots": (1,),
    "kshot.queries": 0,
    "kshot.episodes": 20,
    "kshot.methods": ("learned", "cosine_nn", "logreg_tuned", "logreg_temperature"),
    "sampling.priors": ("gauss_iso",),
    "sampling.episodes": 2,
    "sampling.warmup": 100,
    "sampling.draws": 400,
    "analyses": (),
    "variants": (),
}


def default_config() -> ConfigDict:
    """Return every field with its default value. docs/configs.md is generated from the comments."""
    return ConfigDict(
        {
            # The name of the default workdir.
            "name": "experiment",
            # The report's title.
            "title": "",
            # Seeds the sets, held-out splits, episodes and samplers. Seeds are taken modulo 2**32.
            "seed": 0,
            # Makes the report say that its figures mean nothing.
            "smoke": False,
            # Python files whose `METHODS` and `FAMILIES` join the run.
            "include": (),
            "data": {
                # `cifar100-features`, `cifar100`, `tfds:NAME`, an image directory or an `.npz` file of embeddings.
                "source": PACKAGED_SOURCE,
                # `default`, `random`, `alphabetical`, `cifar_fs` or `fc100`. On CIFAR-100, `default` makes the 20
                # CIFAR-FS test classes new. On other data it is the source's own split, or else the base classes are
                # the network's training classes, or a random 80%.
                "split": "default",
                # Seeds a random split.
                "split_seed": 0,
                # A pretrained backbone to embed with, instead of training a network.
                "backbone": "",
                # The backbone's input size in pixels; 0 is its own.
                "backbone_size": 0,
                # The input size of a network that the run trains.
                "image_size": 32,
                # The maximum number of training and of test examples per class; 0 keeps all.
                "per_class": 0,
                # Keeps only the test images, and treats them as the whole data set.
                "only_test": False,
                # Multiplies every feature.
                "feature_scale": 1.0,
                # Writes the features to `features.npz` in the workdir, as an embeddings file.
                "save_features": False,
            },
            "network": {
                # `thesis` (its Table 3.1), `quick` (Burgess et al.), `wide` (8 convolutions and 384 features) or
                # `resnet12` (640 features).
                "architecture": "thesis",
                # Replaces the widths of the fully connected layers.
                "dense": (),
                # `fast` (Muon with batch normalisation) or `thesis` (Adam with dropout), as `backbones/recipes.py`
                # defines them.
                "recipe": "fast",
                # Overrides the recipe's number of epochs.
                "epochs": placeholder(float),
                # Overrides the recipe's learning rate.
                "learning_rate": placeholder(float),
                # Overrides the recipe's weight decay, which is decoupled as in AdamW.
                "weight_decay": placeholder(float),
                # Overrides whether the recipe mirrors images at random.
                "flip": placeholder(bool),
                # Overrides the recipe's largest random translation, in pixels.
                "shift": placeholder(int),
                # Averages an image's features with those of its mirror image.
                "mirror": False,
                # Also trains on the base classes' test images.
                "use_test_images": False,
                # Seeds the training.
                "seed": 0,
            },
            "top": {
                # The widths of new fully connected layers, trained with Adam on the network's frozen convolutions.
                "dense": (),
                # The dropout in those layers.
                "dropout": 0.5,
                # Their number of training epochs.
                "epochs": 10.0,
            },
            "finetune": {
                # Trains the network further on this many base-class episodes, by gradients through the classifier's
                # fit.
                "episodes": 0,
                # Adam's peak learning rate in fine-tuning.
                "learning_rate": 1e-4,
            },
            "multiset": {
                # The number of sets of base classes, each with its own softmax layer (the thesis's m).
                "num_sets": 1,
                # The number of classes in a set (the thesis's l); 0 is all of them.
                "set_size": 0,
                # The width of a hidden layer; 0 is a linear classifier.
                "hidden": 0,
                # The weight decay, as a prior's variance; 0 tunes it on held-out examples of the base classes.
                "variance": 0.0,
                # False takes the network's own softmax layer unchanged.
                "retrain": True,
            },
            "concept": {
                # The families of priors to fit, and to score on the weights of held-out base classes.
                "priors": (*GAUSSIANS, "gmm3_full", "gmm10_iso", "gmm10_diag", "gmm_superclass", "laplace_diag"),
                # The number of held-out splits of the base classes.
                "splits": 5,
                # The number of classes held out per split, at most a quarter of them.
                "held_out": 10,
            },
            "kshot": {
                # The classes that episodes are drawn from: `new` or `base`.
                "classes": "new",
                # The number of classes in an episode.
                "ways": 5,
                # The numbers of examples per class; an empty list runs no episodes.
                "shots": (1, 5, 10),
                # The number of queries per class; 0 takes all.
                "queries": 0,
                # Queries are test images, if there are any. If False, they are any outside the support set.
                "from_test": True,
                # The number of episodes at each number of shots.
                "episodes": 1000,
                # The number of consecutive episodes that share their classes.
                "restarts": 1,
                # The priors to run on episodes; empty is all of `concept.priors`.
                "priors": (),
                # The inference methods of each prior: `map`, `adam`, `nuts`, `advi` or `advi-fullrank`.
                "inference": ("map",),
                # The methods that run again with the prior's scale tuned; `*` stands for any prior.
                "tune_scale": ("*/map",),
                # The method from which the others' paired differences are taken.
                "reference": "logreg_tuned",
                # The baselines and the variants of `KShotClassifier` to run.
                "methods": (
                    *("learned", "no_prior", "cosine_nn", "class_mean"),
                    *("logreg_mle", "logreg_tuned", "logreg_temperature"),
                ),
            },
            "sampling": {
                # Priors that also run under a sampler, on the first episodes only. `learned` may be listed.
                "priors": ("gauss_iso", "student_t"),
                # The samplers.
                "inference": ("nuts",),
                # The number of episodes to sample; 0 skips sampling.
                "episodes": 100,
                # Warm-up steps per chain.
                "warmup": 500,
                # The draws of all chains together.
                "draws": 2000,
                # Chains per episode.
                "chains": 4,
                # Samples every weight, instead of only the directions that the support set spans.
                "weight_space": False,
            },
            # Further tables and plots for the report.
            "analyses": (),
            # Pairs of a label and `{field: value}`, each a separate run in one report. Their values override the
            # command line's. Labels of the form `Factor: level` get a plot of calibration against each factor.
            "variants": (),
        }
    )


def make_config(preset: str, fields: Mapping[str, object], **presets: Mapping[str, object]) -> ConfigDict:
    """Apply `fields` to the defaults, and then the preset that `--config=NAME.py:preset` names."""
    if preset and preset not in presets:
        raise InputError(f"Unknown preset ':{preset}'; choose from {', '.join(f':{name}' for name in presets)}.")
    config = default_config()
    config.update_from_flattened_dict({**fields, **presets.get(preset, {})})
    config.name += f"-{preset}" if preset else ""
    return config
