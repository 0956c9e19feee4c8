"""Labelled image data sets from TensorFlow Datasets."""

import os
from typing import TYPE_CHECKING

import numpy as np

from kshot_jax.data.dataset import Dataset
from kshot_jax.data.images import read_image
from kshot_jax.data.splits import infer_source_split
from kshot_jax.data.views import Preprocessing
from kshot_jax.errors import InputError
from kshot_jax.progress import create_progress_bar

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

MAX_PIXEL_BYTES = 8 * 2**30
# Other TFDS splits may repeat examples of these, as Omniglot's small1 and small2 do.
_PARTS = ("train", "validation", "test")
_INSTALL_COMMAND = "pip install tensorflow-datasets importlib-resources"


def _prepare_builder(name: str) -> "DatasetBuilder":
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(f"tfds:{name} needs TensorFlow Datasets: {_INSTALL_COMMAND}") from error

    data_directory = os.environ.get("TFDS_DATA_DIR") or os.environ.get("KSHOT_DATA_DIR")
    try:
        builder = tfds.builder(name, data_dir=data_directory, try_gcs=False)
        if not builder.is_prepared():
            download = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=download, file_format="array_record")
        builder.as_data_source()  # Fails for a copy that was prepared as TFRecords.
    except ImportError as error:
        raise InputError(
            f"Preparing tfds:{name} needs TensorFlow: {_INSTALL_COMMAND} tensorflow ({error.name})"
        ) from error
    except Exception as error:  # TFDS has no common base class for its errors.
        raise InputError(f"Cannot prepare tfds:{name}: {(str(error) or repr(error)).splitlines()[0]}") from error
    return builder


def load_tfds(name: str, preprocessing: Preprocessing) -> Dataset:
    """Return the train, validation and test parts, sorted by content because TFDS shuffles its records."""
    builder = _prepare_builder(name)
    from tensorflow_datasets.core.decode import SkipDecoding

    image_key, label_key = builder.info.supervised_keys or ("image", "label")
    features = builder.info.features
    if image_key not in features or label_key not in features or not hasattr(features[label_key], "names"):
        raise InputError(f"tfds:{name} is not a set of images with class labels.")
    parts = [part for part in _PARTS if part in builder.info.splits] or list(builder.info.splits)
    image_count = sum(builder.info.splits[part].num_examples for part in parts)
    if image_count * 3 * preprocessing.crop**2 > MAX_PIXEL_BYTES:
        raise InputError(
            f"tfds:{name} has {image_count} images, over the limit of {MAX_PIXEL_BYTES >> 30} GiB of pixels."
        )
    pixels = np.empty((image_count, preprocessing.crop, preprocessing.crop, 3), np.uint8)
    labels = np.empty(image_count, int)
    example_parts = np.empty(image_count, object)
    # TFDS's own decoding drops palettes, takes CMYK for RGBA and leaves 1-bit images at 0 and 1.
    decoders = {image_key: SkipDecoding()}
    examples = ((part, example) for part in parts for example in builder.as_data_source(part, decoders=decoders))
    with create_progress_bar(f"Reading tfds:{name}", image_count, "image") as bar:
        for row, (part, example) in enumerate(examples):
            try:
                pixels[row] = read_image(example[image_key], preprocessing)
            except InputError as error:
                raise InputError(f"Cannot read an image of tfds:{name}, in its part '{part}': {error}.") from error
            labels[row] = example[label_key]
            example_parts[row] = part
            bar.update()
    order = np.lexsort((pixels.sum(axis=(1, 2, 3)), labels, example_parts == "test"))
    order = order[labels[order] >= 0]  # Withheld labels are -1.
    used_labels, y = np.unique(labels[order], return_inverse=True)
    names = tuple(features[label_key].names[label] for label in used_labels)
    split = infer_source_split(y, example_parts[order], names)
    # Held-out examples are used only if they come from the test part and every class has them.
    is_test = split.is_test & (example_parts[order] == "test")
    is_test &= set(y[is_test]) == set(y[~is_test])
    return Dataset(
        pixels[order],
        y,
        is_test,
        names,
        f"tfds:{name}",
        validation_classes=split.validation_classes,
        test_classes=split.test_classes,
    )
