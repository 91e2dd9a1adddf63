"""An endpoint's shared state, in Ray's own store."""

import pickle
from typing import Any

from ray.exceptions import RayError

from branchwise.cluster import ray_compat
from branchwise_serve.shared_state import SharedState


class RayStore(SharedState):
    """One namespace of that store. Its members are Ray's actors."""

    outage = RayError
    identify = staticmethod(ray_compat.actor_name_and_node)
    list_living = staticmethod(ray_compat.living_actors)

    def __init__(self, name: str) -> None:
        self.name = name

    def put(self, key: str, value: Any) -> None:
        ray_compat.store_value(self.name, key, pickle.dumps(value))

    def read(self, key: str) -> Any:
        value = ray_compat.stored_value(self.name, key)
        return pickle.loads(value) if value else None

    def read_all(self, prefix: str) -> dict[str, Any]:
        values = ray_compat.stored_values(self.name, self.keys(prefix))
        return {key: pickle.loads(value) for key, value in values.items()}

    def keys(self, prefix: str) -> list[str]:
        return ray_compat.stored_keys(self.name, prefix)

    def remove(self, key: str) -> None:
        ray_compat.delete_value(self.name, key)
