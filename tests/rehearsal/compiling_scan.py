"""Prints the shared memory that a hybrid's kernels take at Qwen3.5's widths, on a card that is not there.

python compiling_scan.py CARD
"""

import json
import sys

import torch
import triton
from cards import CARDS
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from branchwise.model.tree.scan import kernels

H, K, X, T = 32, 128, 8192, 128


def main(name):
    major, minor = CARDS[name].capability
    sizes = {}

    def compile_in_place_of_running(kernel, *arguments, grid, warmup, **named):
        options = {key: named.pop(key) for key in ("num_warps", "num_stages") if key in named}
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        constants = {each.name: values[each.name] for each in kernel.params if each.is_constexpr}
        signature = {
            name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names
        }
        aligned = {
            (n,): [["tt.divisibility", 16]] for n, kind in enumerate(signature.values()) if "*" in kind
        }
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, target=GPUTarget("cuda", 10 * major + minor, 32), options=options)
        sizes[kernel.__name__] = compiled.metadata.shared

    JITFunction.run = compile_in_place_of_running
    for dtype in (torch.bfloat16, torch.float32):
        by_token = torch.empty(T, X + 2 * H, dtype=dtype).split([X, H, H], 1)
        weights = [torch.empty(4, X), torch.empty(H), torch.empty(H)]
        plan = [torch.empty(8, dtype=torch.long)] * 6
        kernels.launch(by_token, weights, plan, torch.empty(1, H, K, K), torch.empty(1, 3, X), 64)
        print(json.dumps({"case": str(dtype), "sizes": sizes}))


if __name__ == "__main__":
    main(sys.argv[1])
