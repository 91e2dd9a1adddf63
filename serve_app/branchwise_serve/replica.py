"""One copy of a model, behind its scheduler."""

import asyncio
from dataclasses import dataclass

from branchwise.contract.requests import Request
from branchwise.errors import TokenLimitError
from branchwise.locate import locate
from branchwise.model.spec import EngineSettings
from branchwise_serve.listening import listen_on_node_address_only

_WARM_UP = {"state": "Warming up.", "questions": {"ready": {"type": "noul", "instructions": "Ready?"}}}


@dataclass(frozen=True)
class Answered:
    body: str
    pack_requests: int


class Replica:
    def __init__(self, model_uri: str, settings: EngineSettings) -> None:
        # Imported here so that the ingress, which imports this module, never loads torch.
        from branchwise_serve.scheduler import Scheduler

        listen_on_node_address_only()
        self._model = locate(model_uri)
        engine = self._model.engine(settings)
        engine.warm_up()
        engine.logits([engine.renderer.render(Request.model_validate(_WARM_UP))])
        self._renderer = engine.renderer
        self._scheduler = Scheduler(engine.logits, settings.pack_tokens, engine.cache)

    async def ready(self) -> bool:
        return True

    async def decide(self, request: Request) -> Answered | TokenLimitError:
        """A refusal is returned, not raised: Serve would log it as this replica's failure."""
        from branchwise.decider import respond

        try:
            rendered = await asyncio.to_thread(self._renderer.render, request)
        except TokenLimitError as refusal:
            return refusal
        outcome = await self._scheduler.submit(rendered)
        response = respond(self._model, request, rendered, outcome.logits)
        return Answered(response.model_dump_json(), outcome.pack_requests)
