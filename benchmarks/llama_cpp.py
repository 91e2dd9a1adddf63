"""llama.cpp's prompt processing, on a Llama backbone in Q8_0."""

import json
import subprocess
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from timing import CORES


def write_q8(backbone: str, path: Path) -> None:
    """Writes the weights for timing only: no tokenizer, and no reordering of the heads for RoPE."""
    import gguf

    model = AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, parameter in model.named_parameters():
        weight, theirs = parameter.detach().numpy(), names.get_name(name, try_suffixes=[".weight"])
        if weight.ndim == 1:
            writer.add_tensor(theirs, weight)
        else:
            writer.add_tensor(theirs, gguf.quantize(weight, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """`llama-bench`, at the fastest of its attention kernels, cache types and batch sizes."""

    def __init__(self, programs: Path, backbone: str, tokens: int, work: Path) -> None:
        model = work / f"{Path(backbone).name}.gguf"
        if not model.exists():
            write_q8(backbone, model)
        self._command = [
            programs / "llama-bench",
            "-m",
            model,
            "-p",
            tokens,
            "-n",
            0,
            "-t",
            CORES,
            "-o",
            "json",
        ]
        tried = [
            ["-fa", flash, "-ub", rows, "-ctk", cache, "-ctv", cache]
            for flash in ("on", "off")
            for rows in ("128", "512")
            for cache in ("f16", "bf16")
        ]
        self.settings = min(tried, key=self._seconds)

    def _seconds(self, settings: list[str]) -> float:
        command = list(map(str, [*self._command, *settings, "-r", 3]))
        (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return min(result["samples_ns"]) / 1e9

    def seconds(self) -> float:
        """The best of three prompts."""
        return self._seconds(self.settings)
