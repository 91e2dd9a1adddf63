"""How many replicas there should be. Serve's controller runs this, and may have no Branchwise to import."""

import math
from typing import Any


def by_queued_tokens(context: Any) -> tuple[int, dict[str, Any]]:
    """Returns the replicas needed, each reporting its load in targets. Serve adds the bounds and delays."""
    reported = context.aggregated_metrics or {}
    loads = reported.get("load", {}).values()
    asked = reported.get("was_asked", {}).values()
    if context.current_num_replicas and not loads:
        return context.target_num_replicas, {}
    is_in_use = context.total_num_requests > 0 or any(asked)
    return max(math.ceil(sum(loads)), int(is_in_use)), {}
