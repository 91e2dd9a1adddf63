"""What the foreign templates' renderers share: limits, conversations and probes."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from branchwise.contract.records import Record
from branchwise.contract.remembering import remembering
from branchwise.contract.requests import Question
from branchwise.model.rendering import SPREAD, Askable, Renderer
from branchwise.model.spec import ProbeUse
from branchwise.model.tree.forest import Forest, stop_after
from branchwise.model.tree.render import Asked, RenderedTree, add_turn, gather


class ForeignRenderer(Renderer):
    """Holds requests to their limits. A subclass lays out the paths."""

    @abstractmethod
    def _ask(self, state: Any, questions: Iterable[Question]) -> Asked:
        """The first question's tokens count the state too."""

    def _ask_with_probes(self, state: Any, questions: Collection[Question]) -> Asked:
        """Where only probes answer, the paths end at the deepest layer that they read."""
        uses = list(map(self._find_probe, questions)) if self.spec.probes else []
        if not any(uses):
            yield from self._ask(state, questions)
            return
        known = self.spec.probes or []
        probes = [known[use.number] for use in uses if use]
        needs_every_layer = not all(uses) or any(probe.own_weight for probe in probes)
        layers = None if needs_every_layer else max(probe.layer for probe in probes)
        read = [use.question if use else question for use, question in zip(uses, questions, strict=True)]
        for (rendered, tokens), use in zip(self._ask(state, read), uses, strict=True):
            if use and not known[use.number].own_weight:
                path = stop_after(rendered.paths[0], layers) if layers else rendered.paths[0]
                rendered = replace(rendered, paths=[path], labellings=rendered.labellings[:1])
            yield replace(rendered, probe=use), tokens

    @cached_property
    def _find_probe(self) -> Callable[[Question], ProbeUse | None]:
        return remembering(self.spec.find_probe)

    def render(self, request: Askable) -> RenderedTree:
        asked = self._ask_with_probes(self.spec.order_keys(request.state), request.questions.values())
        as_read = "the request, as the model reads it,"
        return gather(request.questions, asked, 0, self.spec.limits, as_read, SPREAD)

    def render_record(self, record: Record) -> RenderedTree:
        whole = self.render(record)
        forest = Forest(whole.paths)
        earlier = []
        turns = self.spec.order_keys(record.state)
        for count in range(1, record.num_prefixes):
            for rendered, _ in self._ask_with_probes(turns[:count], record.questions.values()):
                earlier.append(rendered)
                add_turn(forest, rendered, self.spec.limits)
        return RenderedTree([*earlier, *whole.questions], whole.usage_tokens, forest.num_tokens)
