"""What the foreign templates' renderers share: limits and conversations."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from branchwise.contract.records import Record
from branchwise.contract.requests import Question
from branchwise.model.rendering import Askable, Renderer
from branchwise.model.tree.forest import Forest
from branchwise.model.tree.render import SPREAD, Asked, RenderedTree, add_turn, gather


class ForeignRenderer(Renderer):
    """Holds requests to their limits. A subclass lays out the paths."""

    @abstractmethod
    def _ask(self, state: Any, questions: Iterable[Question]) -> Asked:
        """The first question's tokens count the state too."""

    def render(self, request: Askable) -> RenderedTree:
        asked = self._ask(self.spec.order_keys(request.state), request.questions.values())
        as_read = "the request, as the model reads it,"
        return gather(request.questions, asked, 0, self.spec.limits, as_read, SPREAD)

    def render_record(self, record: Record) -> RenderedTree:
        whole = self.render(record)
        forest = Forest(whole.paths)
        earlier = []
        turns = self.spec.order_keys(record.state)
        for count in range(1, record.num_prefixes):
            for rendered, _ in self._ask(turns[:count], record.questions.values()):
                earlier.append(rendered)
                add_turn(forest, rendered, self.spec.limits)
        return RenderedTree([*earlier, *whole.questions], whole.usage_tokens, forest.num_tokens)
