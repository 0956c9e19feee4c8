"""Converts a JAX function with static shapes to an ONNX graph, by interpreting its jaxpr.

Calls are inlined, and equations whose inputs are all constants are evaluated.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import onnx
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from kshot_jax.backbones.convolution import convolve_directly
from kshot_jax.errors import InputError

OPSET_VERSION = 18  # The first in which Resize has antialiasing.
_MAX_WEIGHT_BYTES = 2 * 10**9  # A protobuf message is limited to 2 GiB.
_CALL_PRIMITIVES = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
# Primitives that are one ONNX operator without attributes.
_OPERATORS = {
    **{name: name.title() for name in ("abs", "add", "div", "max", "min", "mul", "neg", "sign", "sub")},
    **{name: name.title() for name in ("and", "not", "or", "erf", "exp", "log", "pow", "sqrt", "tanh")},
    "copy": "Identity",
    "stop_gradient": "Identity",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}

type Value = str | np.ndarray  # The name of a tensor in the graph, or a constant.


class _Operand(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    dtype: np.dtype


def _get_type(atom: Var | Literal) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def _to_indices(values: Iterable[int]) -> np.ndarray:
    return np.array(list(values), np.int64)


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}

    def add_node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Append a node with one output, and return the output's name."""
        name = f"{operator}_{len(self.nodes)}"
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(onnx.helper.make_node(operator, input_names, [name], name, **attributes))
        return name

    def _add_constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = array
        return name

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        return self.add_node("Reshape", value, _to_indices(shape)) if isinstance(value, str) else value.reshape(shape)

    def transpose(self, value: Value, axes: Sequence[int]) -> Value:
        if list(axes) == sorted(axes):
            return value
        return self.add_node("Transpose", value, perm=axes) if isinstance(value, str) else value.transpose(axes)

    def cast(self, value: Value, dtype: np.dtype | type) -> str:
        return self.add_node("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def slice_axes(self, value: Value, starts: Sequence[int], ends: Sequence[int], *rest: Iterable[int]) -> str:
        """`rest` is the axes and the steps."""
        return self.add_node("Slice", value, *map(_to_indices, (starts, ends, *rest)))

    def convert_jaxpr(self, jaxpr: ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
        values: dict[Var, Value] = dict(zip(jaxpr.jaxpr.constvars, map(np.asarray, jaxpr.consts), strict=True))
        values.update(zip(jaxpr.jaxpr.invars, inputs, strict=True))

        def get_value(atom: Var | Literal) -> Value:
            return np.asarray(atom.val, _get_type(atom).dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            outputs = self._convert_equation(equation, list(map(get_value, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(get_value, jaxpr.jaxpr.outvars))

    def _convert_equation(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        primitive = equation.primitive
        output_types = list(map(_get_type, equation.outvars))
        if all(math.prod(output.shape) == 0 for output in output_types):
            return [np.zeros(output.shape, output.dtype) for output in output_types]
        if primitive.name == "jit" and equation.params["name"] == "convolve_in_tiles":
            # One Conv node leaves the choice of the algorithm to the runtime.
            return self.convert_jaxpr(jax.make_jaxpr(convolve_directly)(*map(_get_type, equation.invars)), inputs)
        if primitive.name in _CALL_PRIMITIVES:
            return self.convert_jaxpr(equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs)
        if not any(isinstance(value, str) for value in inputs):
            result = primitive.bind(*inputs, **equation.params)
            return list(map(np.asarray, result if primitive.multiple_results else [result]))
        input_types = map(_get_type, equation.invars)
        operands = [_Operand(value, aval.shape, aval.dtype) for value, aval in zip(inputs, input_types, strict=True)]
        return [self._convert_primitive(primitive.name, operands, equation.params, output_types[0].shape)]

    def _convert_primitive(
        self, name: str, operands: list[_Operand], params: Mapping[str, Any], shape: tuple[int, ...]
    ) -> Value:
        """Return the value of a primitive's output, whose shape is `shape`."""
        add_node = self.add_node
        values = [operand.value for operand in operands]
        x = values[0]
        one = np.ones((), operands[0].dtype)
        match name:
            case _ if name in _OPERATORS:
                return add_node(_OPERATORS[name], *values)
            case _ if name in _REDUCTIONS:
                return add_node(_REDUCTIONS[name], x, _to_indices(params["axes"]), keepdims=0, noop_with_empty_axes=1)
            case "argmax" | "argmin":
                index = add_node(f"Arg{name[3:].title()}", x, axis=params["axes"][0], keepdims=0)
                return self.cast(index, params["index_dtype"])
            case "ne":
                return add_node("Not", add_node("Equal", *values))
            case "is_finite":
                return add_node("Less", add_node("Abs", x), np.asarray(np.inf, one.dtype))
            case "square" | "integer_pow":
                exponent = params.get("y", 2)
                power = functools.reduce(functools.partial(add_node, "Mul"), [x] * abs(exponent))
                return power if exponent > 0 else add_node("Reciprocal", power)
            case "rsqrt":
                return add_node("Reciprocal", add_node("Sqrt", x))
            case "erfc":
                return add_node("Sub", one, add_node("Erf", x))
            case "expm1":
                return add_node("Sub", add_node("Exp", x), one)
            case "log1p":
                return add_node("Log", add_node("Add", x, one))
            case "select_n":
                return add_node("Where", x, values[2], values[1])
            case "convert_element_type":
                return self.cast(x, params["new_dtype"])
            case "reshape" | "squeeze":
                return self.reshape(x, shape)
            case "transpose":
                return self.transpose(x, params["permutation"])
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], operands[0].shape, strict=True))
                aligned_shape = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
                aligned = self.reshape(x, aligned_shape)
                return aligned if aligned_shape == shape else add_node("Expand", aligned, _to_indices(shape))
            case "concatenate":
                return add_node("Concat", *values, axis=params["dimension"])
            case "stack":
                axis = params["axis"]
                return add_node("Concat", *(add_node("Unsqueeze", v, _to_indices([axis])) for v in values), axis=axis)
            case "slice":
                steps = params["strides"] or [1] * len(shape)
                return self.slice_axes(x, params["start_indices"], params["limit_indices"], range(len(shape)), steps)
            case "rev":
                axes = params["dimensions"]
                ends = [-shape[axis] - 1 for axis in axes]
                return self.slice_axes(x, [-1] * len(axes), ends, axes, [-1] * len(axes))
            case "pad" if not any(interior for _, _, interior in params["padding_config"]):
                low, high, _ = zip(*params["padding_config"], strict=True)
                return add_node("Pad", x, _to_indices(low + high), values[1])
            case "gather":
                return self._convert_gather(*operands, params=params, shape=shape)
            case "dot_general":
                return self.reshape(self._convert_dot(*operands, dimensions=params["dimension_numbers"]), shape)
            case "conv_general_dilated":
                return self._convert_convolution(x, values[1], params)
            case "reduce_window_max":
                return self._convert_max_pool(x, params)
        raise NotImplementedError(f"The JAX primitive {name} has no conversion to ONNX.")

    def _convert_dot(self, left: _Operand, right: _Operand, *, dimensions: Sequence[Sequence[Sequence[int]]]) -> str:
        """Multiply `[*batch, m, k]` by `[*batch, k, n]`."""
        (left_contracted, right_contracted), (left_batch, right_batch) = dimensions

        def group_axes(operand: _Operand, batch: Sequence[int], contracted: Sequence[int], is_left: bool) -> Value:
            free = [axis for axis in range(len(operand.shape)) if axis not in (*batch, *contracted)]
            groups = [*([axis] for axis in batch), *((free, contracted) if is_left else (contracted, free))]
            transposed = self.transpose(operand.value, [axis for group in groups for axis in group])
            return self.reshape(transposed, [math.prod(operand.shape[axis] for axis in group) for group in groups])

        left_matrices = group_axes(left, left_batch, left_contracted, is_left=True)
        right_matrices = group_axes(right, right_batch, right_contracted, is_left=False)
        return self.add_node("MatMul", left_matrices, right_matrices)

    def _convert_gather(
        self, operand: _Operand, indices: _Operand, *, params: Mapping[str, Any], shape: tuple[int, ...]
    ) -> str:
        """Index the flattened operand: each element's offset for start indices of zero, plus its start's offset."""
        dimensions = params["dimension_numbers"]
        offsets = np.arange(math.prod(operand.shape), dtype=np.int32).reshape(operand.shape)
        zero_offsets = jax.lax.gather(offsets, np.zeros(indices.shape, np.int32), dimensions, params["slice_sizes"])
        strides = _to_indices(math.prod(operand.shape[axis + 1 :]) for axis in dimensions.start_index_map)
        start_offsets = self.add_node("MatMul", self.cast(indices.value, np.int64), strides[:, None])
        start_shape = [1 if axis in dimensions.offset_dims else size for axis, size in enumerate(shape)]
        flat_indices = self.add_node(
            "Add", np.asarray(zero_offsets, np.int64), self.reshape(start_offsets, start_shape)
        )
        return self.add_node("Gather", self.reshape(operand.value, [-1]), flat_indices)

    def _convert_convolution(self, images: Value, kernel: Value, params: Mapping[str, Any]) -> Value:
        """ONNX convolves in the layout NCHW; ONNX Runtime cancels the transposes between layers."""
        image_axes, kernel_axes, output_axes = params["dimension_numbers"]
        low, high = zip(*params["padding"], strict=True)
        output = self.add_node(
            "Conv",
            self.transpose(images, image_axes),
            self.transpose(kernel, kernel_axes),
            strides=params["window_strides"],
            pads=low + high,
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        return self.transpose(output, np.argsort(output_axes).tolist())

    def _convert_max_pool(self, images: Value, params: Mapping[str, Any]) -> Value:
        """Pool the two spatial axes of NHWC images."""
        low, high = zip(*params["padding"][1:3], strict=True)
        output = self.add_node(
            "MaxPool",
            self.transpose(images, (0, 3, 1, 2)),
            kernel_shape=params["window_dimensions"][1:3],
            strides=params["window_strides"][1:3],
            pads=low + high,
        )
        return self.transpose(output, (0, 2, 3, 1))


def _describe_tensor(name: str, tensor_type: jax.ShapeDtypeStruct) -> onnx.ValueInfoProto:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(tensor_type.dtype)
    return onnx.helper.make_tensor_value_info(name, element_type, tensor_type.shape)


def convert_to_onnx(
    function: Callable[[jax.Array], Sequence[jax.Array]],
    input_name: str,
    input_type: jax.ShapeDtypeStruct,
    output_names: Sequence[str],
) -> onnx.ModelProto:
    """Convert a function of one array. Arrays that it closes over become the graph's initializers."""
    jaxpr, output_types = jax.make_jaxpr(function, return_shape=True)(input_type)
    builder = _GraphBuilder()
    for name, value in zip(output_names, builder.convert_jaxpr(jaxpr, [input_name]), strict=True):
        builder.add_node("Identity", value)
        builder.nodes[-1].output[0] = name
    # Drop the nodes that no output depends on, such as a network's own classification head.
    required_names = set(output_names)
    for node in reversed(builder.nodes):
        if node.output[0] in required_names:
            required_names.update(node.input)
    nodes = [node for node in builder.nodes if node.output[0] in required_names]
    constants = {name: array for name, array in builder.constants.items() if name in required_names}
    if (byte_count := sum(array.nbytes for array in constants.values())) > _MAX_WEIGHT_BYTES:
        raise InputError(f"An ONNX file holds at most 2 GB, and this model's weights are {byte_count / 1e9:.1f} GB.")
    outputs = list(map(_describe_tensor, output_names, output_types))
    graph = onnx.helper.make_graph(nodes, "kshot", [_describe_tensor(input_name, input_type)], outputs)
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET_VERSION)])
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return model
