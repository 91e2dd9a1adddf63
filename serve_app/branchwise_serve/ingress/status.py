"""What `/status` says: the versions, canaries, replicas and alerts."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from branchwise_serve.ingress.view import View
from branchwise_serve.observability.canary import Comparison
from branchwise_serve.observability.learning import Learning


class SideStatus(BaseModel):
    requests: int = Field(description="Requests that it got during the trial")
    errors: int = Field(description="Those on which it failed")
    refused: int = Field(description="Those that it turned away")
    p50_ms: float | None = Field(description="Its median latency")
    p95_ms: float | None = Field(description="The 95th percentile of its latency")


class CanaryStatus(BaseModel):
    model: str = Field(description="The version that is tried out")
    share: float = Field(description="The share of the requests that it gets")
    is_shadow: bool = Field(description="Whether callers never get its answers")
    reason: str | None = Field(description="The reason that was given for the trial")
    failed_rules: list[str] = Field(description="The gate's rules that it was forced past")
    who: str = Field(description="Who started the trial")
    when: datetime = Field(description="When the trial started")
    questions: int = Field(description="Questions that both versions answered")
    disagreement: float | None = Field(description="The share of those on which they differ")
    holder: SideStatus = Field(description="The version that holds the alias")
    candidate: SideStatus = Field(description="The version that is tried out")


class LargerStatus(BaseModel):
    model: str = Field(description="Its name, or the address of its endpoint")
    replicas: int | None = Field(description="Its replicas, or null if another endpoint serves it")


class RouteStatus(BaseModel):
    name: str = Field(description="The name that it is served under")
    model: str = Field(description="The version that answers now")
    replicas: int = Field(description="Replicas that are ready to answer")
    canary: CanaryStatus | None = Field(description="The canary or shadow, if there is one")
    escalates_to: LargerStatus | None = Field(default=None, description="The larger model, if it has one")
    learning: Learning | None = Field(default=None, description="With --learn, how far a student has got")


class AlertStatus(BaseModel):
    route: str = Field(description="The name that it is about. It is empty for the whole endpoint")
    reason: str = Field(description="The kind of alert, as the metrics name it")
    message: str = Field(description="What is wrong")


class LostProcess(BaseModel):
    role: str = Field(description="controller, ingress or replica")
    id: str = Field(description="Its id in the log")
    node: str = Field(description="The address of its node")
    time: datetime = Field(description="When the loss was noticed")


class EndpointStatus(BaseModel):
    models: list[RouteStatus] = Field(description="One for each model that is served")
    alerts: list[AlertStatus] = Field(description="What needs attention now")
    ingresses: int = Field(description="Processes that take HTTP requests")
    lost_processes: list[LostProcess] = Field(description="The latest processes that died, oldest first")


async def describe_endpoint(view: View) -> dict[str, Any]:
    """Returns an `EndpointStatus` as JSON."""
    overview = await view.overview()
    models: list[dict[str, Any]] = []
    for route in view.table.routes:
        canary = None
        if route.trial and route.tried:
            canary = {
                "model": route.tried.name,
                **route.trial.model_dump(mode="json", exclude={"format_version", "version"}),
                **overview.figures.comparisons.get(route.trial_key, Comparison()).summary(),
            }
        replicas = overview.replicas[route.pool]
        card = {"name": route.label, "model": route.model.name, "replicas": replicas, "canary": canary}
        models.append(card)
        if larger := route.larger.get(route.model.uri):
            replicas = overview.replicas[route.escalation_pool]
            card["escalates_to"] = {"model": larger.name, "replicas": replicas}
        elif endpoint := route.model.endpoint:
            card["escalates_to"] = {"model": endpoint.url, "replicas": None}
        if overview.learning:
            card["learning"] = overview.learning.model_dump()
    alerts = [
        {"route": route, "reason": reason, "message": message}
        for (route, reason), message in overview.figures.alerts.items()
        if message is not None
    ]
    return {
        "models": models,
        "alerts": alerts,
        "ingresses": overview.ingresses,
        "lost_processes": list(overview.past.losses),
    }
