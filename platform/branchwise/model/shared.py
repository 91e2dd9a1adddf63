"""One backbone and one prefix cache, which several adapters may share.

One adapter is merged into the weights, and costs nothing. Each other adds its own low-rank update to every
projection, and takes the merged one's away.
"""

from typing import Any

from peft import PeftModel

from branchwise.model.cache import PrefixCache
from branchwise.model.device import best_device
from branchwise.model.forest import PIECE_TOKENS
from branchwise.model.fused import Adapter, FusedBackbone
from branchwise.model.network import DecisionModel
from branchwise.model.runners import BucketedRunner, Runner
from branchwise.model.spec import EngineSettings

DEFAULT_CACHE_MB = {"cpu": 1024, "cuda": 4096}
RUNNERS: dict[str, type[Runner]] = {"cpu": Runner, "cuda": BucketedRunner}


def merged_backbone(model: DecisionModel) -> Any:
    return model.backbone.merge_and_unload() if isinstance(model.backbone, PeftModel) else model.backbone


class SharedBackbone:
    def __init__(self, model: DecisionModel, adapter: Adapter, settings: EngineSettings) -> None:
        """Consumes the backbone of `model`, whose `adapter` becomes the merged one."""
        self.device, path_tokens = best_device(), model.spec.limits.path_tokens
        self.merged, self.vocabulary = adapter, model.head.vocabulary
        self._backbone = backbone = FusedBackbone(merged_backbone(model), path_tokens, self.device)
        cache_mb = DEFAULT_CACHE_MB[self.device.type] if settings.cache_mb is None else settings.cache_mb
        working_tokens = path_tokens + max(settings.pack_tokens, PIECE_TOKENS)
        self.cache = PrefixCache(
            backbone.key_value_shape, backbone.dtype, self.device, int(cache_mb * 2**20), working_tokens
        )
        self._runners: dict[Adapter, Runner] = {}

    def runner(self, adapter: Adapter) -> Runner:
        if adapter not in self._runners:
            backbone = (
                self._backbone if adapter is self.merged else self._backbone.adapted(adapter, self.merged)
            )
            self._runners[adapter] = RUNNERS[self.device.type](backbone, self.cache)
        return self._runners[adapter]

    def forget(self, adapter: Adapter) -> None:
        self._runners.pop(adapter, None)

    def merge(self, adapter: Adapter, backbone: Any) -> None:
        """`backbone` is a fresh `merged_backbone`, so no rounding builds up from one rollout to the next."""
        self._runners.clear()  # they hold the old layers
        self._backbone.replace_layers(backbone, self.device)
        self.merged = adapter
