"""How many replicas there should be. Serve's controller runs this, and may have no Branchwise to import."""

import math
from typing import Any


def by_queued_tokens(context: Any) -> tuple[int, dict[str, Any]]:
    """Each replica reports its queue in units of the target. Serve adds the bounds and the delays."""
    reported = context.aggregated_metrics or {}
    loads, asked = (reported.get(name, {}).values() for name in ("load", "was_asked"))
    if context.current_num_replicas and not loads:
        return context.target_num_replicas, {}
    is_in_use = context.total_num_requests > 0 or any(asked)
    return max(math.ceil(sum(loads)), int(is_in_use)), {}
