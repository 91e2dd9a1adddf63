"""Answering rows with a loaded model. A bad row gets its reason, and never fails the others."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from branchwise.contract.json import is_unicode
from branchwise.decision.questions import PreparedQuestions
from branchwise.errors import InputError, TokenLimitError
from branchwise.formats.dataset import load_record_fields
from branchwise.loading.loaded import LoadedModel, Prepared, collector_paused
from branchwise.model.rendering import Binding, Query
from branchwise.rows.columns import Values
from branchwise.rows.reader import RowReader
from branchwise.rows.recipe import RowRules
from branchwise.rows.row import Row
from branchwise.rows.truncation import Truncator
from branchwise.scoring.sheet import Scored


class RowScorer:
    """Asks each row the questions of a recipe with one source."""

    def __init__(
        self, loaded: LoadedModel, recipe: RowRules, reader: RowReader, is_dataset: bool = False
    ) -> None:
        model = loaded.model
        self._loaded = loaded
        self._reader = reader
        self._is_dataset = is_dataset
        self._redacts = bool(recipe.redact or model.manifest.spec.redact)
        self._truncator = Truncator(recipe, model.manifest.spec, loaded.engine.renderer.tokenizer)
        # The engine's own has the questions' tokens already.
        self._bind = lru_cache(16)(self._bind_to_the_limit) if recipe.max_tokens else loaded.bind
        fixed = reader.find_fixed_questions()
        self._fixed = model.questions.prepare(fixed) if fixed else None

    def _bind_to_the_limit(self, questions: PreparedQuestions) -> Binding:
        return Binding(self._truncator.renderer, questions.redacted, bool(self._loaded.model.manifest.words))

    def score(self, texts: Sequence[Any], get_row: Callable[[int], Row]) -> Scored:
        """`texts` has an item for each row. A row whose item is the whole of its state need not be read."""
        scored = Scored(list(texts))
        by_row = self._prepare(scored, get_row)
        asked = list(by_row)
        for group in self._loaded.decide(list(by_row.values())):
            scored.groups.append(group._replace(rows=[asked[row] for row in group.rows]))
        return scored

    @collector_paused()
    def _prepare(self, scored: Scored, get_row: Callable[[int], Row]) -> dict[int, Prepared]:
        states = scored.states
        prepared: dict[int, Prepared] = {}
        plain = None if self._redacts else self._fixed
        binding = self._bind(plain) if plain else None
        for number, state in enumerate(states):
            try:
                if plain and type(state) is str and state.strip() and (state.isascii() or is_unicode(state)):
                    questions = plain
                else:
                    states[number] = None
                    state, questions = self._read(get_row(number))
                    states[number] = state
                try:
                    prepared[number] = state, questions, (binding or self._bind(questions)).check(state)
                except TokenLimitError:
                    query = Query(state, questions.redacted)
                    rendered, _ = self._truncator.fit(query)
                    prepared[number] = query.state, questions, rendered
                    scored.shortened.add(number)
            except InputError as error:
                scored.errors[number] = self._reader.reason(error, get_row(number))
        return prepared

    def _read(self, row: Row) -> tuple[Any, PreparedQuestions]:
        model = self._loaded.model
        if self._is_dataset:
            values: Values | None = load_record_fields(row.values["record"])
        else:
            values = self._reader.values(row, filtered=False)
        if values is None:
            raise InputError("the source's function left the row out.")
        if self._fixed:
            return model.read_state(self._reader.read_valid_state(values)), self._fixed
        request = self._reader.request(values)
        return model.read_state(request.state), model.questions.prepare_request(request)
