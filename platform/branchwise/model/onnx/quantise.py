"""Putting an ONNX encoder's products in int8, as `model/int8` does: a Hadamard rotation, and a scale a row.

ONNX Runtime's own quantiser gives a whole batch one scale, so an answer would depend on its batch.

Shapes: K inputs, N outputs.
"""

from copy import deepcopy
from functools import cache
from math import gcd

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.linalg import hadamard

BLOCK = 64
MAX_WEIGHT_CODE = 127
# Seven bits, since without VNNI the runtime adds pairs of products in 16 bits, and eight would overflow.
MAX_INPUT_CODE = 63
_RUNTIME_OPERATORS = "com.microsoft"


def quantise_products(original: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy in which every product with a weight is in int8."""
    model = deepcopy(original)
    graph = model.graph
    del graph.node[:]
    weights = {tensor.name: tensor for tensor in graph.initializer}

    def add_constant(value: np.ndarray | np.generic, name: str = "") -> str:
        name = name or f"constant.{len(graph.node)}.{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add_node(kind: str, *inputs: str, output: str = "", domain: str = "") -> str:
        output = output or f"int8.{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [output], domain=domain))
        return output

    one, last_axis = add_constant(np.float32(1)), add_constant(np.array([-1]))
    zero_point, step = (
        add_constant(np.uint8(MAX_INPUT_CODE + 1)),
        add_constant(np.float32(1 / MAX_INPUT_CODE)),
    )
    tiny = add_constant(np.float32(1e-20))

    @cache  # queries, keys and values share their input
    def quantise_rows(inputs: str, block: int) -> tuple[str, str]:
        blocks = add_node("Reshape", inputs, add_constant(np.array([-1, block])))
        rotated = add_node("MatMul", blocks, add_constant(_make_rotation(block)))
        rows = add_node("Reshape", rotated, add_node("Shape", inputs))
        lowest = add_node("Neg", add_node("ReduceMin", rows, last_axis))
        scales = add_node("Mul", add_node("Max", add_node("ReduceMax", rows, last_axis), lowest, tiny), step)
        scaled = add_node("Mul", rows, add_node("Reciprocal", scales))
        return add_node("QuantizeLinear", scaled, one, zero_point), scales

    for node in original.graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights:
            graph.node.append(node)
            continue
        tensor = weights[node.input[1]]
        weights_NK = numpy_helper.to_array(tensor).T
        block = gcd(BLOCK, weights_NK.shape[1])
        weights_NK = (weights_NK.reshape(-1, block) @ _make_rotation(block)).reshape(weights_NK.shape)
        scales_N = np.maximum(np.abs(weights_NK).max(1), 1e-20) / MAX_WEIGHT_CODE
        codes, scales = quantise_rows(node.input[0], block)
        product = add_node(
            "MatMulIntegerToFloat",
            codes,
            add_constant(np.rint(weights_NK.T / scales_N).astype(np.int8), f"{tensor.name}.int8"),
            one,
            add_constant(scales_N),
            zero_point,
            domain=_RUNTIME_OPERATORS,
        )
        add_node("Mul", product, scales, output=node.output[0])
        graph.initializer.remove(tensor)
    model.opset_import.append(helper.make_opsetid(_RUNTIME_OPERATORS, 1))
    return model


def _make_rotation(size: int) -> np.ndarray:
    return np.asarray(hadamard(size) / size**0.5, np.float32)
