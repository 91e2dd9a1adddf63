"""Prints the shared memory that the attention's kernels take on a card that is not there.

python compiling.py CARD [PRECISION/WIDTH]...
"""

import json
import sys

import torch
import triton
from cards import CARDS
from pretending import Kernel, pretend
from triton.backends.compiler import GPUTarget

from branchwise.model.tree.attention import flex
from branchwise.model.tree.forest import extend
from branchwise.model.tree.pack import lay_out

# 96 stands for the widths that torch has no tiles of their own for.
HEAD_WIDTHS = (64, 96, 128, 256)
PRECISIONS = {"bf16": torch.bfloat16, "fp32": torch.float32}
# Tokens and past. torch compiles apart for one block of queries, and for one block of keys.
SERVING_SHAPES, TRAINING_SHAPES = [(128, 0), (128, 512), (256, 512)], [(128, 0), (256, 0)]


def shared_bytes(kernel, card):
    launch, (major, minor) = kernel.launch, card.capability
    signature, constants = launch["triton_meta"]["signature"], launch["triton_meta"]["constants"]
    # CUDA's allocations are aligned, which lets Triton stage more of them in shared memory.
    pointers = [place for place, kind in enumerate(signature.values()) if kind.startswith("*")]
    aligned = {(place,): [["tt.divisibility", 16]] for place in pointers}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel.function, signature, constants, aligned),
        target=GPUTarget("cuda", 10 * major + minor, 32),
        options={"num_warps": launch["num_warps"], "num_stages": launch["num_stages"]},
    )
    return compiled.metadata.shared


def attend(dtype, head_width, tokens, past, learns):
    pack = lay_out([extend(None, [0], [0])])[0].padded(tokens, past, 1)
    with torch.set_grad_enabled(learns):
        query, key, value = (
            torch.zeros(1, heads, length, head_width, dtype=dtype, requires_grad=learns)
            for heads, length in ((32, tokens), (8, past + tokens), (8, past + tokens))
        )
        output = flex.FlexTreeAttention(pack)(query, key, value, head_width**-0.5, None)
        if learns:
            output.backward(torch.ones_like(output))


def main(name, *only):
    card, sizes = CARDS[name], {"forward": [], "backward": []}

    def measured(source):
        if (kernel := Kernel(source)).is_attention:
            sizes[kernel.direction].append(shared_bytes(kernel, card))
        return kernel

    pretend(card, measured)
    for case in only or [f"{precision}/{width}" for precision in PRECISIONS for width in HEAD_WIDTHS]:
        precision, width = case.split("/")
        for learns, shapes in ((False, SERVING_SHAPES), (True, TRAINING_SHAPES)):
            for tokens, past in shapes:
                attend(PRECISIONS[precision], int(width), tokens, past, learns)
        print(json.dumps({"case": case} | {direction: max(each) for direction, each in sizes.items()}))
        for each in sizes.values():
            each.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
