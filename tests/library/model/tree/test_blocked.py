import random

import pytest
import torch

from branchwise.model.tree.attention import blocked
from branchwise.model.tree.forest import Forest, extend
from branchwise.model.tree.pack import lay_out
from walking import visibility_by_walking


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("window", [None, 5])
def test_blocks_apply_exactly_the_tree_whichever_segments_are_cached(monkeypatch, window, share):
    """Segments of nearly one length make unrelated tokens line up by position, which must fool nothing."""
    for name, size in (("BLOCK_QUERIES", 2), ("LONG_RUN", 3), ("CAUSAL_RUN", 4)):
        monkeypatch.setattr(blocked, name, size)
    for seed in range(300):
        rng, grown = random.Random(seed), []
        for token in range(10):
            grown.append(extend(rng.choice([None, *grown]), [token] * rng.choice([2, 2, 4]), reads=[0, 1]))
        segments = [s for s in Forest(grown).depth_first() if s is grown[-1] or rng.random() < 0.6]
        pack, past = lay_out(segments)
        expected = visibility_by_walking(segments, past, pack, window)
        for queries in (torch.arange(len(pack.tokens_T)), pack.reads_R):
            applied = torch.zeros_like(expected[queries], dtype=torch.int)
            plan = blocked.plan_blocks(pack, queries, window, torch.float32, share)
            for block in plan.blocks + plan.shared:
                seen = torch.ones_like(applied[block.queries, block.keys])
                seen = seen.tril() if block.is_causal else seen
                applied[block.queries, block.keys] += seen if block.mask is None else block.mask == 0
            assert torch.equal(applied, expected[queries].int()), seed
