"""Which version answers to which name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from branchwise.artifacts.ref import CHAMPION, AliasRef, VersionRef, parse_ref
from branchwise.errors import InputError, suggest
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.remote.address import SDK_DEFAULT_MODEL

if TYPE_CHECKING:
    from branchwise.registry.aliases import Aliases, Canary


@dataclass(frozen=True)
class Route:
    """One MODEL of the command. A rollout replaces it whole, so a request never sees half of one."""

    model: ResolvedModel
    pool: str
    alias: str | None = None
    """The alias that it follows."""
    trial: "Canary | None" = None
    tried: ResolvedModel | None = None
    since: int = 0
    """The number of the routing table that last changed it."""
    larger_pool: str | None = None
    """Where the models run that its versions escalate to, if not in their own pool."""
    larger: Mapping[str, ResolvedModel] = field(default_factory=dict)
    """Those models, by the URI of the version that escalates."""
    listed: ResolvedModel | None = None
    """For a student of an endpoint, a stand-in that has that endpoint's questions."""

    @property
    def known_as(self) -> ResolvedModel:
        """The model whose questions callers list and ask by id, which for a student is its teacher."""
        teacher = self.larger.get(self.model.uri) if self.model.manifest.takeover else None
        return teacher or self.listed or self.model

    @property
    def escalation_pool(self) -> str:
        return self.larger_pool or self.pool

    def held_by_pool(self) -> list[tuple[str, ResolvedModel, bool]]:
        """Returns each model that it needs, with its pool and whether that must have it to answer callers."""
        held = []
        for version in filter(None, (self.tried, self.model)):
            held.append((self.pool, version, version is self.model))
            if larger := self.larger.get(version.uri):
                held.append((self.escalation_pool, larger, version is self.model))
        return held

    @property
    def trial_key(self) -> str:
        """A key for the canary's figures, which start afresh whenever the route changes."""
        return f"{self.label} {self.since}"

    @property
    def label(self) -> str:
        return f"{self.model.manifest.name}@{self.alias}" if self.alias else self.model.name


def approved_version(aliases: "Aliases", alias: str) -> int | None:
    """Returns the alias's holder. If the champion got there with no record, the last that has a record."""
    if alias != CHAMPION or aliases.is_on_record(alias):
        return aliases.holders.get(alias)
    return next((move.version for move in reversed(aliases.history(alias))), None)


def _model_and_alias(model: str) -> tuple[ResolvedModel, str | None]:
    ref = parse_ref(model)
    if not isinstance(ref, AliasRef):
        return fetch_model(ref), None
    from branchwise.registry.aliases import Aliases
    from branchwise.registry.versions import Registry

    registry = Registry()
    version = registry.resolve(ref)
    number = approved_version(Aliases(registry, version.name), ref.alias)
    if number is None:
        raise InputError(
            f"{version.uri} is the champion, but never met the gate. Run `branchwise models promote` on it."
        )
    return fetch_model(VersionRef(version.name, number)), ref.alias


def _name_backbone(model: ResolvedModel) -> str:
    return model.uri if model.manifest.has_full_weights else model.manifest.spec.backbone.name


def first_routes(models: Sequence[str]) -> list[Route]:
    """Returns a route for each model. Models of one backbone share a pool of replicas."""
    routes: list[Route] = []
    pools: dict[str, str] = {}
    for given in models:
        model, alias = _model_and_alias(given)
        pool = pools.setdefault(_name_backbone(model), f"model-{len(pools)}")
        route = Route(model, pool, alias)
        if any(earlier.label == route.label for earlier in routes):
            raise InputError(f"Two of the models are called {route.label!r}. Serve each name once.")
        routes.append(route)
    for number, route in enumerate(routes):
        if larger := route.model.larger():
            # Even on the small model's backbone it gets a pool of its own, so that the two scale apart.
            backbone = _name_backbone(larger)
            if pools.get(backbone) == route.pool:
                backbone += " larger"
            pool = pools.setdefault(backbone, f"model-{len(pools)}")
            routes[number] = replace(route, larger_pool=pool, larger={route.model.uri: larger})
    return routes


def list_pools(routes: Sequence[Route]) -> list[str]:
    return sorted({pool for route in routes for pool in (route.pool, route.escalation_pool)})


def list_names(routes: Sequence[Route], aliases: Mapping[str, str]) -> dict[str, int]:
    """Returns each name that `model` may take, with the number of the first route to claim it."""
    names: dict[str, int] = {}
    for number, route in enumerate(routes):
        for name in (route.model.name, route.label, route.model.manifest.name, SDK_DEFAULT_MODEL):
            names.setdefault(name, number)
    lasting = {
        name: number
        for name, number in names.items()
        if not (routes[number].alias and name == routes[number].model.name)
    }
    for alias, name in aliases.items():
        if name not in lasting:
            raise InputError(f"--alias {alias}={name}: no model keeps that name. {suggest(name, lasting)}")
    return names | {alias: lasting[name] for alias, name in aliases.items()}
