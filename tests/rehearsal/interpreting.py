"""Prints how far the kernels that an L40S would get are from the reference, in Triton's CPU interpreter.

TRITON_INTERPRET=1 python interpreting.py
"""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import triton.language as tl
from cards import CARDS
from pretending import Kernel, pretend
from torch._inductor.runtime.triton_helpers import libdevice

from branchwise.model import compute
from branchwise.model.spec import EngineSettings
from branchwise.model.tree import network
from branchwise.model.tree.engine import runners, shared
from branchwise.model.tree.engine.engine import TreeEngine
from tiny import gradients, largest_gap, random_model, random_requests, render, save_backbone

ROWS = 64


class Interpreted(Kernel):
    attention_kernels = 0
    all_kernels = 0

    def __init__(self, source):
        super().__init__(source)
        Interpreted.attention_kernels += self.is_attention
        Interpreted.all_kernels += 1

    def run(self, *arguments, stream):
        if self.is_attention:  # its grid comes last
            self.function[arguments[-3:]](*arguments[:-3])
        else:
            named = dict(zip(self.launch["triton_meta"]["signature"], arguments, strict=False))
            blocks = {"XBLOCK": ROWS} | ({"R0_BLOCK": ROWS} if "R0_BLOCK" in self.function.arg_names else {})
            self.function[(-(-named["xnumel"] // ROWS),)](*arguments, **blocks)


def served(backbone):
    """The gap in probabilities, and the kernels that requests had to wait for."""
    engine = TreeEngine(random_model(backbone), EngineSettings(pack_tokens=384))
    with ThreadPoolExecutor(1) as brief_thread:
        brief_thread.submit(engine.warm_up).result()
    warm, model = Interpreted.attention_kernels, random_model(backbone)
    all_warm = Interpreted.all_kernels
    long_state = {"state": "red box " * 350, "questions": {"q": {"type": "noul", "instructions": "red"}}}
    rendered = render(model.renderer, [*random_requests(1, count=2), long_state])
    with torch.no_grad():
        expected = model.reference_logits(rendered)
    gaps = [largest_gap([row for rows in engine.logits(rendered) for row in rows], expected) for _ in "12"]
    return {"gap": max(gaps), "kernels": warm, "late_kernels": Interpreted.all_kernels - all_warm}


def gradient_gap(backbone):
    model = random_model(backbone)
    batch = render(model.renderer, random_requests(2, count=1))
    expected = gradients(model, model.reference_logits(batch))
    return float((gradients(model, model(batch)) - expected).abs().max())


def main():
    pretend(CARDS["L40S"], Interpreted)
    network.ATTENTION["cpu"], shared.RUNNERS["cpu"] = network.ATTENTION["cuda"], runners.BucketedRunner
    libdevice.rsqrt, libdevice.exp = (lambda x: tl.rsqrt(x)), (lambda x: tl.exp(x))  # only a card has its own
    compute.COMPILED_ON.add("cpu")
    with tempfile.TemporaryDirectory() as folder:
        backbone = save_backbone(folder, "qwen2", num_attention_heads=2, num_key_value_heads=1, head_dim=128)
        print(json.dumps(served(backbone) | {"gradient_gap": gradient_gap(backbone)}))


if __name__ == "__main__":
    main()
