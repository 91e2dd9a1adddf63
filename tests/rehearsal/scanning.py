"""Prints how far a hybrid's GPU path is from the reference: replayed, with its kernels interpreted.

TRITON_INTERPRET=1 python scanning.py
"""

import json
import random
import tempfile

import pytest
import torch
import torch.nn.functional as F

from branchwise.model.spec import EngineSettings, SnapshotShape
from branchwise.model.tree.chunks import ChunkPlan
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise.model.tree.forest import Forest, extend
from branchwise.model.tree.recurrence import DeltaRule, TreeRecurrence
from branchwise.model.tree.scan import check_scan, lay_out_scan, scan
from branchwise.model.tree.snapshot_pool import SnapshotPool
from recording import with_graphs
from tiny import largest_gap, random_model, random_requests, render, save_backbone


def served(backbone):
    model = random_model(backbone)
    engine = TreeEngine(random_model(backbone), EngineSettings(pack_tokens=128, cache_mb=0.3))
    engine.warm_up()
    graphs = engine.num_graphs
    long_state = {"state": "red box " * 200, "questions": {"q": {"type": "noul", "instructions": "red"}}}
    rendered = render(model.renderer, [*random_requests(1, count=2), long_state])
    with torch.no_grad():
        expected = model.reference_logits(rendered)
    gaps = [largest_gap([row for rows in engine.logits(rendered) for row in rows], expected) for _ in "12"]
    return {"gap": max(gaps), "graphs": graphs, "reused": engine.tokens_reused}


def layer(key_heads, heads, key_width, value_width):
    channels = 2 * key_heads * key_width + heads * value_width
    rates = torch.linspace(-6, 2, heads).exp()
    rule = DeltaRule(0, key_heads, key_width, torch.randn(4, channels) / 2, F.silu, rates, torch.randn(heads))
    return rule, SnapshotShape([0], (heads, key_width, value_width), (3, channels))


def random_tree_gap(seed):
    """Deep forks, snapshots in and out, and once keys that are all alike, which is hardest to invert."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rule, shape = layer(1, 2, 8, 40)
    past = [extend(None, [number]) for number in range(2)]
    segments = []
    for number in range(30):
        parent = segments[-1] if segments and seed == 0 else rng.choice([None, *past, *segments[-4:]])
        segments.append(extend(parent, [number + 2] * rng.choice([1, 2, 3, 9, 70 if number < 4 else 5])))
    leaves = [extend(parent, [99]) for parent in segments[::2]]
    segments = [each for each in Forest(segments + leaves).depth_first() if each not in past]
    wanted = {each.key: slot for slot, each in enumerate(rng.sample(segments, 3), start=3)}
    plan = ChunkPlan(segments, 4, {each.key: slot for slot, each in enumerate(past, start=1)}, wanted)
    widths = [shape.tail[1], 2, 2]
    by_token = torch.randn(-(-plan.num_tokens // 128) * 128, sum(widths))
    if seed == 1:
        by_token = 3 * by_token[:1].abs() + by_token / 100
    pools = [SnapshotPool(shape, 5, by_token.device) for _ in "12"]
    for plain, fused in zip(*(pool.get_layer(0) for pool in pools), strict=True):
        plain[1:] = fused[1:] = torch.randn_like(plain[1:])
    parts = by_token.split(widths, 1)
    expected = TreeRecurrence(plan, by_token.device, pools[0])(rule, *parts), *pools[0].get_layer(0)
    found = scan(lay_out_scan(plan, len(by_token)), pools[1], rule, *parts), *pools[1].get_layer(0)
    return max(float((a - b).abs().max() / b.abs().max()) for a, b in zip(found, expected, strict=True))


def main():
    with_graphs(pytest.MonkeyPatch(), "cpu")
    result = {"trees_gap": max(map(random_tree_gap, range(6)))}
    real_widths = layer(1, 2, 128, 128)
    result["checks"] = [check_scan(*real_widths, dtype) for dtype in (torch.float32, torch.bfloat16)]
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(result | served(save_backbone(folder, "qwen3_5_text"))))


if __name__ == "__main__":
    main()
