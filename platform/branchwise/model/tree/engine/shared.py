"""One backbone and one prefix cache, which several adapters may share.

In fp32 one adapter is merged into the weights, and costs nothing. Each other adds its own low-rank update to
every projection, and takes the merged one's away. In bf16 none is merged, since that would round away much
of a small update. In int8 the adapter is merged before the weights are rounded, so nothing is shared.
"""

from collections.abc import Callable
from operator import call
from typing import Any

from peft import PeftModel

from branchwise.model.lanes import size_pass
from branchwise.model.network import Network
from branchwise.model.spec import EngineSettings
from branchwise.model.tree.architectures import snapshot_shape
from branchwise.model.tree.engine.backbone import FusedBackbone, fused_layers
from branchwise.model.tree.engine.cache import PrefixCache
from branchwise.model.tree.engine.layers import Layer
from branchwise.model.tree.engine.products import Adapter
from branchwise.model.tree.engine.runners import BucketedRunner, Runner
from branchwise.model.tree.forest import PIECE_TOKENS
from branchwise.model.tree.head import CausalHead

DEFAULT_CACHE_MB = {"cpu": 1024, "cuda": 4096}
RUNNERS: dict[str, type[Runner]] = {"cpu": Runner, "cuda": BucketedRunner}


def merged_backbone(model: Network) -> Any:
    return model.backbone.merge_and_unload() if isinstance(model.backbone, PeftModel) else model.backbone


def working_tokens(path_tokens: int, pack_tokens: int) -> int:
    """Returns the keys and values that the request in hand may need, beyond the cache's budget."""
    return path_tokens + max(pack_tokens, PIECE_TOKENS)


class SharedBackbone:
    """A fused backbone and its prefix cache, with a runner for each adapter."""

    def __init__(self, model: Network, adapter: Adapter, settings: EngineSettings) -> None:
        """Consumes the backbone of `model`, whose adapter is `adapter`."""
        self.device = model.compute.device
        path_tokens = model.spec.limits.path_tokens
        assert isinstance(model.head, CausalHead)
        self.vocabulary = model.head.vocabulary
        self.merges = model.compute.is_fp32
        weights = model.backbone
        if isinstance(weights, PeftModel):
            weights = weights.merge_and_unload() if self.merges else weights.unload()
        self.merged = adapter if self.merges else Adapter(weights)
        self._backbone = FusedBackbone(weights, self.merged, path_tokens, model.compute)
        self.conv_width = self._backbone.conv_width
        cache_mb = DEFAULT_CACHE_MB[self.device.type] if settings.cache_mb is None else settings.cache_mb
        working = working_tokens(path_tokens, size_pass(model.compute, settings.pack_tokens))
        self.cache = PrefixCache(
            self._backbone.key_value_shape,
            self._backbone.dtype,
            self.device,
            int(cache_mb * 2**20),
            working,
            snapshot_shape(weights.config),
        )
        self._runners: dict[Adapter, Runner] = {}

    def runner(self, adapter: Adapter) -> Runner:
        if adapter not in self._runners:
            self._runners[adapter] = self._new_runner(adapter)
        return self._runners[adapter]

    def _new_runner(self, adapter: Adapter) -> Runner:
        return RUNNERS[self.device.type](self._backbone.adapted(adapter), self.cache)

    def compile(self, adapter: Adapter) -> None:
        """Compiles the adapter's kernels. It leaves the cache alone, so it may run beside other passes."""
        self._new_runner(adapter).compile()

    def forget(self, adapter: Adapter) -> None:
        self._runners.pop(adapter, None)

    def merge(self, adapter: Adapter, backbone: Any, between_passes: Callable[..., Any] = call) -> None:
        """Makes `adapter` the merged one, by swapping in the layers of `backbone` one at a time.

        `backbone` is a fresh `merged_backbone`, so no rounding builds up from one rollout to the next. Every
        adapter gives its own answers after each layer, so passes may go on meanwhile.
        """
        for number, layer in enumerate(fused_layers(backbone, adapter, self._backbone.compute)):
            between_passes(self._replace_layer, number, layer)
        self.merged = adapter

    def _replace_layer(self, number: int, layer: Layer) -> None:
        self._backbone.replace_layer(number, layer)
        for adapter, runner in self._runners.items():
            runner.backbone.replace_layer(number, layer.adapted(adapter, number))
            # A new one, since its graphs read the old layer's weights.
            self._runners[adapter] = type(runner)(runner.backbone, self.cache)
