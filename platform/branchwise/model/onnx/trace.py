"""Tracing an `apart` network's stock encoder and its head into ONNX graphs.

Shapes: W windows, T their padded length, L layers that are read, E model width, P options.
"""

import io
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from safetensors.numpy import save
from torch import Tensor, nn

from branchwise.model.encoder.apart.head import ApartHead
from branchwise.model.encoder.apart.network import ApartNetwork
from branchwise.model.network import Network
from branchwise.model.onnx import BLEND, EMBEDDINGS, ENCODER, HEAD, INT8_ENCODER
from branchwise.model.onnx.quantise import quantise_products

OPSET = 20


class _WindowSums(nn.Module):
    def __init__(self, network: ApartNetwork) -> None:
        super().__init__()
        self.backbone = network.backbone.merge_and_unload() if network.adapter() else network.backbone
        self.backbone.set_attn_implementation("eager")
        self._taps = network.taps
        self._is_cls = network.renderer.template.pooling == "cls"

    def forward(self, embedded_WTE: Tensor, mask_WT: Tensor) -> Tensor:
        output = self.backbone(inputs_embeds=embedded_WTE, attention_mask=mask_WT, output_hidden_states=True)
        weights_W1T = mask_WT[:, None].float()
        sums = [weights_W1T @ output.hidden_states[tap] for tap in self._taps]
        last_WTE = output.last_hidden_state
        sums.append(weights_W1T.sum(2, True) * last_WTE[:, :1] if self._is_cls else weights_W1T @ last_WTE)
        return torch.cat(sums, 1)


class _Classifier(nn.Module):
    def __init__(self, head: ApartHead) -> None:
        super().__init__()
        self.head = head

    def forward(self, instructions_1E: Tensor, options_PE: Tensor, rows_P: Tensor) -> Tensor:
        return self.head.classify(instructions_1E, options_PE, rows_P)


def _trace(module: nn.Module, inputs: Mapping[str, Tensor], axes: Mapping[str, list[int]]) -> onnx.ModelProto:
    file = io.BytesIO()
    with warnings.catch_warnings():
        # Of sizes that tracing may fix. The export is compared with the network on other sizes instead.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def write_graphs(network: Network, folder: Path, with_int8: bool) -> None:
    """Consumes an fp32 network. Each weight gets a file, so that both encoders can share it."""
    assert isinstance(network, ApartNetwork)
    head, width = network.head, network.backbone.config.hidden_size
    sums = _WindowSums(network)
    np.save(folder / EMBEDDINGS, sums.backbone.get_input_embeddings().weight.detach().numpy())
    inputs = {"embedded": torch.ones(2, 3, width), "mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}
    encoder = _trace(sums, inputs, {name: [0, 1] for name in inputs})
    if with_int8:
        _save(quantise_products(encoder), folder / INT8_ENCODER)
    _save(encoder, folder / ENCODER)

    inputs = {
        "instructions": torch.ones(1, width),
        "options": torch.ones(2, width),
        "rows": torch.zeros(2, dtype=torch.long),
    }
    onnx.save(_trace(_Classifier(head), inputs, {"options": [0], "rows": [0]}), folder / HEAD)
    blend = {
        "layers": head.blend.layers_DR.contiguous().numpy(),
        "hashes": head.blend.hashes_F.int().numpy(),
        "weights": head.blend.weights_FR.half().contiguous().numpy(),
    }
    (folder / BLEND).write_bytes(save(blend))


def _save(model: onnx.ModelProto, path: Path) -> None:
    (path.parent / "weights").mkdir(exist_ok=True)
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > 2**16:
            location = f"weights/{tensor.name.replace(':', '_')}"
            (path.parent / location).write_bytes(tensor.raw_data)
            onnx.external_data_helper.set_external_data(tensor, location)
            tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
