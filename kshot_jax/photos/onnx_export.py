"""Exports a photo model as one ONNX file, converted from the JAX code that computes its predictions."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from kshot_jax import __version__
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.data.regions import ASPECT_RATIO_TOLERANCE, FrameCrop
from kshot_jax.data.views import Preprocessing
from kshot_jax.errors import InputError
from kshot_jax.io.atomic import atomic_write
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.paths import PathLike
from kshot_jax.photos.prediction import get_backbone, get_classifier

try:
    import onnx

    from kshot_jax.photos.jaxpr_to_onnx import convert_to_onnx
except ImportError as error:
    raise InputError("The export needs the onnx package. Install it with: pip install onnx") from error

_PRODUCER = "kshot_jax"


def _format_crop_nodes(crop: FrameCrop | None) -> str:
    """Return the nodes that compute `area` from `image` as `FrameCrop.compute_box` does, in ONNX's text syntax."""
    if crop is None:
        return "area = Identity (image)"
    frame_size = f"Constant <value=double[2] {{{crop.frame_height}, {crop.frame_width}}}> ()"
    tolerance = "1e30" if crop.is_relative else ASPECT_RATIO_TOLERANCE
    # ONNX has no assertion. An index that is out of range makes the runtime fail with the name of the node.
    return f"""
        image_shape = Shape <end=2> (image)
        image_size = Cast <to=11> (image_shape)
        frame_size = {frame_size if crop.frame_width else "Identity (image_size)"}
        corners = Constant <value=double[2, 2] {{{crop.top!r}, {crop.left!r}, {crop.bottom!r}, {crop.right!r}}}> ()
        half = Constant <value=double {{0.5}}> ()
        products = Mul (corners, image_size)
        exact_box = Div (products, frame_size)
        shifted_box = Add (exact_box, half)
        box = Cast <to=7> (shifted_box)
        zero_index = Constant <value=int64 {{0}}> ()
        one_index = Constant <value=int64 {{1}}> ()
        box_start = Gather (box, zero_index)
        box_end = Gather (box, one_index)

        scales = Div (image_size, frame_size)
        vertical_scale = Gather (scales, zero_index)
        horizontal_scale = Gather (scales, one_index)
        scale_difference = Sub (vertical_scale, horizontal_scale)
        distortion = Abs (scale_difference)
        tolerance = Constant <value=double {{{tolerance}}}> ()
        max_distortion = Mul (tolerance, vertical_scale)
        is_distorted = Greater (distortion, max_distortion)
        is_outside = Greater (box_end, image_shape)
        is_invalid = Or (is_distorted, is_outside)
        invalid_flags = Cast <to=7> (is_invalid)
        check_index = ReduceMax <keepdims=0> (invalid_flags)
        box_ends = Unsqueeze (box_end, zero)
        [image_size_must_fit_the_crop] checked_end = Gather (box_ends, check_index)
        area = Slice (image, box_start, checked_end)
    """


def build_preprocessing_graph(view: Preprocessing) -> onnx.GraphProto:
    """Return `extract_view` for a dynamic image size, which a jaxpr cannot have. It rounds per axis, like Pillow."""
    kernel = f'mode="{"linear" if view.bilinear else "cubic"}", cubic_coeff_a=-0.5, antialias=1, exclude_outside=1'
    first, last, step = (-1, -view.crop - 1, -1) if view.mirror else (0, view.crop, 1)
    return onnx.parser.parse_graph(f"""
        view (uint8[height, width, 3] image) => (float[1, {view.crop}, {view.crop}, 3] pixels)
        <
            int64[1] resize = {{{view.resize}}}, int64[1] crop = {{{view.crop}}}, int64[1] zero = {{0}},
            int64[1] two = {{2}}, int64[2] spatial_axes = {{2, 3}}, float black = {{0}}, float white = {{255}},
            int64[1] first = {{{first}}}, int64[1] last = {{{last}}}, int64[1] step = {{{step}}}
        > {{
            {_format_crop_nodes(view.frame_crop)}
            size = Shape <end=2> (area)
            shortest = {"Identity" if view.whole else "ReduceMin"} (size)
            numerator = Mul (size, resize)
            scaled = Div (numerator, shortest)
            rows, columns = Split <num_outputs=2> (scaled)
            planes = Transpose <perm=[2, 0, 1]> (area)
            batch = Unsqueeze (planes, zero)
            float_batch = Cast <to=1> (batch)
            input_rows, input_columns = Split <num_outputs=2> (size)
            batch_shape = Shape <end=2> (float_batch)
            horizontal_shape = Concat <axis=0> (batch_shape, input_rows, columns)
            horizontal = Resize <{kernel}> (float_batch, , , horizontal_shape)
            horizontal_rounded = Round (horizontal)
            horizontal_clipped = Clip (horizontal_rounded, black, white)
            resized_shape = Concat <axis=0> (batch_shape, rows, columns)
            resized = Resize <{kernel}> (horizontal_clipped, , , resized_shape)
            rounded = Round (resized)
            clipped = Clip (rounded, black, white)
            margin = Sub (scaled, crop)
            start = Div (margin, two)
            end = Add (start, crop)
            square = Slice (clipped, start, end, spatial_axes)
            channels_last = Transpose <perm=[0, 2, 3, 1]> (square)
            pixels = Slice (channels_last, first, last, two, step)
        }}""")


def is_export(path: Path) -> bool:
    """Return True if `export_model` wrote `path`. An ONNX file names its producer in its first bytes."""
    with path.open("rb") as file:
        return _PRODUCER.encode() in file.read(32)


def export_model(model: PhotoModel, path: PathLike, backbone: PathLike | None = None) -> None:
    """Write the preprocessing, the backbone and the classifier of `model` as one ONNX file.

    The graph's input is `image`, upright RGB as uint8 `[height, width, 3]`. Its outputs are `probabilities`
    `[classes]`, the scalars `familiarity` and `unknown`, and `accepted` if the model has an acceptance threshold.
    The graph applies the model's crop. If the model learned from boxes and has no crop, `image` is one box's pixels.

    Parameters
    ----------
    model : PhotoModel
        The model to export.
    path : str or os.PathLike
        The file to write.
    backbone : str or os.PathLike, optional
        The location of the model's backbone, if it has moved.

    Raises
    ------
    InputError
        If the backbone does not match the model, the weights exceed 2 GB, or `path` cannot be written.
    """
    matched_backbone = get_backbone(model, backbone)
    view = matched_backbone.preprocessing
    if model.crop or model.has_only_regions:
        view = view._replace(resize=view.crop, whole=True)
    if matched_backbone.precision != "float32":  # ONNX Runtime has no bfloat16 matrix product on a CPU.
        matched_backbone = load_backbone(matched_backbone.name, "float32")
    compute_features = matched_backbone.apply
    assert compute_features
    classifier = get_classifier(model)
    threshold = model.acceptance_threshold
    output_names = ["probabilities", "familiarity", "unknown"]
    metadata = {"class_names": json.dumps(model.classes)}
    if view.intensity_range:
        metadata["intensity_range"] = json.dumps(view.intensity_range)
    if model.crop:
        metadata["crop"] = json.dumps(model.crop._asdict())
    if threshold:
        output_names.append("accepted")
        metadata["acceptance_threshold"] = json.dumps(threshold._asdict())

    def predict(pixels: jax.Array) -> list[jax.Array]:
        prediction = classifier.predict_open_set(compute_features(pixels))
        log_probs, familiarity, unknown = (batch[0] for batch in prediction)
        probabilities = jnp.exp(log_probs)
        outputs = [probabilities, familiarity, unknown]
        if threshold:
            outputs.append(~unknown & (probabilities.max() >= threshold.min_probability))
        return outputs

    pixel_type = jax.ShapeDtypeStruct((1, view.crop, view.crop, 3), np.float32)
    network = convert_to_onnx(predict, "pixels", pixel_type, output_names)
    preprocessing = onnx.compose.add_prefix_graph(
        build_preprocessing_graph(view), "view/", rename_inputs=False, rename_outputs=False
    )
    # Edited in place, because onnx.compose.merge_graphs would copy the weights several times.
    for index, node in enumerate(preprocessing.node):
        network.graph.node.insert(index, node)
    network.graph.initializer.extend(preprocessing.initializer)
    network.graph.input[0].CopyFrom(preprocessing.input[0])
    network.producer_name = _PRODUCER
    network.producer_version = __version__
    onnx.helper.set_model_props(network, metadata)
    with atomic_write(path) as file:
        file.write(network.SerializeToString())
