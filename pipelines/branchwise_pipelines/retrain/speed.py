"""Giving a successor the speed that `models optimize` gave its parent, which training does not hand on."""

from branchwise.lifecycle.policy import Policy
from branchwise.lifecycle.promote import Gate
from branchwise.lifecycle.results.versions import Verdict
from branchwise.loading.resolve import fetch_model
from branchwise.registry.versions import Registry, Version
from branchwise_pipelines.optimize import DEFAULT_MAX_LOSS
from branchwise_pipelines.optimize.search import optimize
from branchwise_pipelines.optimize.trials import count_layers


def optimise_alike(version: Version, dataset: str, policy: Policy) -> tuple[Version, Verdict, str] | None:
    """Returns a faster version at the same depth, with its verdict and report, if one passes the gate."""
    found = optimize(version.uri, dataset, DEFAULT_MAX_LOSS, [count_layers(fetch_model(version.ref))], 0)
    if found.model == version.uri:
        return None
    judged = Gate(policy).promote(found.model, is_dry_run=True)
    return (Registry().resolve(found.model), judged, str(judged.report)) if judged.passed else None
