"""As much of the GPU path as a CPU can run: buckets, the block mask and FlexAttention's forward pass."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from branchwise.model.spec import EngineSettings
from branchwise.model.tree.attention import flex
from branchwise.model.tree.attention.flex import BLOCK, block_mask, bucket
from branchwise.model.tree.engine import engine, shared
from branchwise.model.tree.engine.runners import BucketedRunner
from branchwise.model.tree.forest import Forest, extend
from branchwise.model.tree.pack import lay_out
from tiny import WINDOW, largest_gap, random_model, random_requests, render
from walking import visibility_by_walking


def test_buckets_are_few_and_waste_little():
    sizes = {size: bucket(size) for size in range(1, 65_537)}
    assert len(set(sizes.values())) == 18
    assert all(
        padded % BLOCK == 0 and size <= padded < max(size + BLOCK, 1.5 * size)
        for size, padded in sizes.items()
    )


@pytest.mark.parametrize("window", [None, WINDOW, 300])
@pytest.mark.parametrize("seed", range(3))
def test_the_block_mask_is_exactly_the_tree(backbone, seed, window):
    requests = render(random_model(backbone).renderer, random_requests(seed, count=10))
    segments = Forest(path for request in requests for path in request.paths).depth_first()
    segments = [segment for number, segment in enumerate(segments) if not (segment.reusable and number % 2)]
    pack, past = lay_out(segments)
    pack = pack.padded(bucket(len(pack.tokens_T)), bucket(pack.num_past), bucket(len(pack.reads_R)))
    expected = visibility_by_walking(segments, past, pack, window)

    for queries in (torch.arange(len(pack.tokens_T)), pack.reads_R):
        mask = block_mask(pack, queries, window)
        by_rule = mask.mask_mod(0, 0, torch.arange(len(queries))[:, None], torch.arange(expected.shape[1]))
        applied = torch.zeros_like(by_rule)
        for row in range(len(queries) // BLOCK):
            rows = slice(row * BLOCK, (row + 1) * BLOCK)
            for block in mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]]:
                keys = slice(block * BLOCK, (block + 1) * BLOCK)
                applied[rows, keys] = by_rule[rows, keys]
            for block in mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]]:
                applied[rows, block * BLOCK : (block + 1) * BLOCK] = True
        assert torch.equal(applied, expected[queries])
    assert block_mask(pack, torch.arange(len(pack.tokens_T)), window).sparsity() > 50


def test_the_bucketed_flex_path_equals_the_reference_cold_and_warm(backbone_of, monkeypatch):
    monkeypatch.setitem(shared.RUNNERS, "cpu", BucketedRunner)
    backbone = backbone_of("qwen2")
    model, fast = (
        random_model(backbone),
        engine.TreeEngine(random_model(backbone), EngineSettings(pack_tokens=128)),
    )
    fast.warm_up()
    rendered = render(model.renderer, random_requests(1, count=6))
    with torch.no_grad():
        expected = model.reference_logits(rendered)
    for _ in ("cold", "warm"):
        assert largest_gap([row for rows in fast.logits(rendered) for row in rows], expected) < 1e-5


def test_any_thread_may_compile_more_shapes_than_torch_allows_by_default(monkeypatch):
    """A replica warms up in one thread and answers in another."""
    traced = torch.compile(
        lambda query, *args, **kwargs: query + 1, backend="eager", fullgraph=True, dynamic=False
    )
    monkeypatch.setattr(flex, "_compiled_attention", lambda: traced)

    def attend(tokens):
        pack, heads = lay_out([extend(None, [0])])[0].padded(tokens, 0, 0), torch.zeros(1, 1, tokens, 4)
        return flex.FlexTreeAttention(pack)(heads, heads, heads, 1.0, None).shape[1]

    sizes = [BLOCK * count for count in range(1, 13)]
    with ThreadPoolExecutor(1) as other_thread:
        assert [attend(sizes[0]), *other_thread.map(attend, sizes[1:])] == sizes


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_the_engine_in_bf16_stays_near_fp32_on_any_processor(backbone_of, family):
    model = random_model(backbone_of(family))
    rounded = engine.TreeEngine(random_model(backbone_of(family), dtype=torch.bfloat16))
    rendered = render(model.renderer, random_requests(1))
    with torch.no_grad():
        expected = model.reference_logits(rendered)
    assert 1e-5 < largest_gap([row for rows in rounded.logits(rendered) for row in rows], expected) < 0.05
