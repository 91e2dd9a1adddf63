"""Rendering: a request becomes token paths with marked read positions.

Template 1, with | for the reserved delimiter and ^ after each token that is read:

    state first     Text: STATE |Question: Q |Options: A |^ B |^ Answer:^
    schema first    Question: Q |Options: A |^ B |^ Text: STATE |Answer:^
    leaf            Text: STATE |Question: Q |Answer:^ A |^        (one path an option)
    noul as a leaf  Text: STATE |Question: Q |Yes if: ... |No if: ... |Answer:^

Checkpoints are trained on these exact tokens. Any change needs a new template version.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, Self, cast

from branchwise.contract.json import as_text
from branchwise.contract.records import Record
from branchwise.contract.remembering import remembering
from branchwise.contract.requests import Choice, Noul, NoulCriteria, Question, QuestionType, Score
from branchwise.model.rendering import SPREAD, Askable, Rendered, Renderer, require_within
from branchwise.model.spec import Limits, ModelSpec, ProbeUse, Readout, Template
from branchwise.model.tokenizer import SafeTokenizer, Tokens
from branchwise.model.tree.forest import PIECE_TOKENS, Forest, Segment, extend

REMEMBERED_QUESTIONS = 512

Option = tuple[str, str]
"""The name that the prior scores, and the text that the model reads."""


@dataclass(frozen=True)
class Labelling:
    """The labels that one path gave a question's outcomes, in the caller's order."""

    weight: float
    """Its part in the question's logits."""
    tokens: Sequence[int]
    rows: Sequence[int]
    """Each label's row in the head."""
    outcomes: Sequence[Sequence[int]] | None = None
    """Where replies part: the outcomes that go on with each token, which get its log-probability among
    these tokens. None if each outcome has a token, in order, and gets its logit."""


@dataclass(frozen=True)
class RenderedQuestion:
    """One question as token paths, with what the head needs to read them."""

    type: QuestionType
    readout: Readout | Literal["label"]
    paths: Sequence[Segment]
    """A pointer has one path, read at each option and then at the decision. A leaf has one for each
    option, read at the decision and then at the option. A noul's one leaf is read only at the decision."""
    num_outcomes: int
    option_names: tuple[Tokens, ...]
    """The tokens of each option's name, for the prior. Empty for a noul as a leaf."""
    order: Sequence[int]
    """For each option as the model reads it, its place in the caller's list."""
    labellings: Sequence[Labelling] = ()
    """One for each path of a question that is read at labels. Each of those paths has one read."""
    probe: ProbeUse | None = None
    """If a probe answers it. All of the above are then of the question that the probe was fitted on."""


@dataclass(frozen=True)
class RenderedTree(Rendered):
    """A request's questions as paths. Its parts are their segments."""

    questions: Sequence[RenderedQuestion]
    usage_tokens: int
    compute_tokens: int

    @property
    def paths(self) -> Iterator[Segment]:
        return (path for question in self.questions for path in question.paths)

    @cached_property
    def parts(self) -> Mapping[bytes, int]:
        return {segment.key: len(segment.tokens) for segment in Forest(self.paths).depth_first()}

    @property
    def affinity_key(self) -> list[bytes]:
        roots = {}
        for path in self.paths:
            *_, root = path.lineage()
            roots[root.key] = len(root.tokens)
        # The longest root first, which is a menu where there is one.
        return sorted(roots, key=lambda key: -roots[key])

    @property
    def outcome_counts(self) -> list[int]:
        return [len(each.probe.columns) if each.probe else each.num_outcomes for each in self.questions]

    @property
    def question_keys(self) -> list[Hashable]:
        return [
            (*(path.key for path in each.paths), *(each.probe.columns if each.probe else ()))
            for each in self.questions
        ]

    @property
    def longest_sequence(self) -> int:
        return max(path.end for path in self.paths)

    def count(self, token: int) -> int:
        return sum(segment.tokens.count(token) for path in self.paths for segment in path.lineage())

    def concat(self, other: Self) -> Self:
        tokens = Forest(self.paths).add(other.paths).num_tokens
        return type(self)([*self.questions, *other.questions], self.usage_tokens, tokens)


def list_questions(requests: Sequence[Rendered]) -> list[RenderedQuestion]:
    """Returns every question. A network or an engine is only ever given what its own renderer made."""
    return [question for request in cast(Sequence[RenderedTree], requests) for question in request.questions]


def list_segments(requests: Sequence[Rendered]) -> list[Segment]:
    """Returns the requests' merged forest, depth first. Trees that stop at one layer are together."""
    paths = (path for question in list_questions(requests) for path in question.paths)
    return Forest(sorted(paths, key=lambda path: path.layers or 0)).depth_first()


@dataclass(frozen=True)
class _Branch:
    """A question's tokens, which depend on no state."""

    stem: Tokens
    option_reads: Tokens = ()
    option_names: tuple[Tokens, ...] = ()
    leaves: tuple[Tokens, ...] = ()


def list_options(question: Question) -> tuple[Option, ...]:
    def described(name: str, description: Any) -> Option:
        spoken = name.replace("_", " ")
        return spoken, spoken if description is None else f"{spoken}: {as_text(description)}"

    if isinstance(question, Score):
        return tuple((as_text(level), as_text(level)) for level in question.criteria)
    if isinstance(question, Choice):
        return tuple(described(*option) for option in question.criteria.items())
    sides = question.criteria or NoulCriteria()
    return described("no", sides.false), described("yes", sides.true)


Asked = Iterator[tuple[RenderedQuestion, int]]
"""Each question as paths, with the tokens that it adds to the usage."""


def gather(
    ids: Iterable[str], asked: Asked, usage: int, limits: Limits, as_read: str, mend: str
) -> RenderedTree:
    """Joins a request's questions, or refuses the first that takes it past a limit."""
    questions = []
    forest = Forest()
    for question_id, (rendered, tokens) in zip(ids, asked, strict=True):
        questions.append(rendered)
        usage += tokens
        what = f"the state with question {question_id!r}"
        require_within(max(path.end for path in rendered.paths), limits.path_tokens, what, "Shorten either.")
        require_within(usage, limits.request_tokens, "the request", SPREAD)
        require_within(forest.add(rendered.paths).num_tokens, limits.forest_tokens, as_read, mend)
    return RenderedTree(questions, usage, forest.num_tokens)


def add_turn(forest: Forest, rendered: RenderedQuestion, limits: Limits) -> None:
    what = "the conversation, with its questions after every turn,"
    mend = "Join its turns into fewer, or shorten the questions."
    require_within(forest.add(rendered.paths).num_tokens, limits.request_tokens, what, mend)


class TreeRenderer(Renderer):
    """Renders requests by template 1, and remembers the tokens of recent questions."""

    def __init__(self, tokenizer: SafeTokenizer, spec: ModelSpec, owner: bytes = b"") -> None:
        super().__init__(tokenizer, spec, owner)
        assert isinstance(spec.template, Template)
        self._start: Tokens = () if spec.template.start_token is None else (spec.template.start_token,)
        self._delimiter: Tokens = (spec.template.delimiter_token,)
        self._text_cue = tokenizer.encode("Text:")
        self._question_cue = tokenizer.encode("Question:")
        self._answer_cue = tokenizer.encode("Answer:")
        self._pointer = lru_cache(REMEMBERED_QUESTIONS)(self._pointer_branch)
        self._leaves = lru_cache(REMEMBERED_QUESTIONS)(self._leaf_branch)
        self._remembered = remembering(lambda asked: (spec.as_trained(asked), spec.is_schema_first(asked)))
        self._noul = lru_cache(REMEMBERED_QUESTIONS)(self._noul_branch)

    def render(self, request: Askable) -> RenderedTree:
        state = self._state_parts(self.spec.order_keys(request.state))
        opening = self._start + self._text_cue
        # States share the opening. A long text is a root of its own, which attention runs unmasked.
        is_long_text = not isinstance(request.state, list) and len(state[0]) > PIECE_TOKENS
        parts = [opening + state[0]] if is_long_text else [opening, *state]
        state_path = _chain(None, parts, True, self._owner)
        asked = (self._question(question, state_path, state) for question in request.questions.values())
        as_read = "the request, with its state repeated under each schema-first question,"
        mend = "Spread those questions over several requests."
        return gather(request.questions, asked, state_path.end, self.spec.limits, as_read, mend)

    def count_state_tokens(self, text: str) -> int | None:
        return len(self._state_parts(text)[0])

    def render_record(self, record: Record) -> RenderedTree:
        whole = self.render(record)
        if record.num_prefixes == 1:
            return whole
        turns = self._state_parts(self.spec.order_keys(record.state))
        path = _chain(None, [self._start + self._text_cue], True, self._owner)
        questions = []
        forest = Forest()
        for count, turn in enumerate(turns, start=1):
            path = extend(path, turn, reusable=True)
            for question in record.questions.values():
                questions.append(self._question(question, path, turns[:count])[0])
                add_turn(forest, questions[-1], self.spec.limits)
        return RenderedTree(questions, whole.usage_tokens, forest.num_tokens)

    def _question(
        self, question: Question, state_path: Segment, state: list[Tokens]
    ) -> tuple[RenderedQuestion, int]:
        question, is_schema_first = self._as_trained(question)
        readout: Readout = getattr(self.spec.readouts, question.type)
        instructions = None if question.instructions is None else as_text(question.instructions)
        order = self._order_options(question)
        options = tuple(map(list_options(question).__getitem__, order))
        if readout == "pointer":
            branch = self._pointer(instructions, options)
        elif isinstance(question, Noul):
            sides = question.criteria or NoulCriteria()
            yes = None if sides.true is None else as_text(sides.true)
            no = None if sides.false is None else as_text(sides.false)
            branch = self._noul(instructions, yes, no)
        else:
            branch = self._leaves(instructions, options)

        closing = self._delimiter + self._answer_cue
        if is_schema_first:
            reads = [read + len(self._start) for read in branch.option_reads]
            menu = extend(None, self._start + branch.stem + self._text_cue, reads, True, self._owner)
            decision = _ending_in_a_read(_chain(menu, state), closing)
        else:
            # Siblings all start with the same cue, so it is a segment of its own and is computed once.
            cue = () if instructions is None else self._question_cue
            reads = [read - len(cue) for read in branch.option_reads]
            lead = extend(state_path, self._delimiter + cue)
            decision = _ending_in_a_read(lead, branch.stem[len(cue) :] + self._answer_cue, reads)
        paths = [_ending_in_a_read(decision, leaf) for leaf in branch.leaves] or [decision]
        rendered = RenderedQuestion(question.type, readout, paths, len(order), branch.option_names, order)
        return rendered, len(branch.stem) + len(closing) + sum(map(len, branch.leaves))

    def _as_trained(self, question: Question) -> tuple[Question, bool]:
        """Returns the question as the model should read it, and whether it goes before the state."""
        if not self.spec.questions:
            return question, self.spec.is_schema_first(question)
        return self._remembered(question)

    def _state_parts(self, state: Any) -> list[Tokens]:
        limit = self.spec.limits.path_tokens
        if not isinstance(state, list):
            return self._encode_limited([as_text(state)], limit, "the state")
        require_within(len(state), limit, "the state", "Shorten it.")
        elements = self._encode_limited(map(as_text, state), limit, "the state")
        return [self._delimiter + element for element in elements]

    def _encode_limited(self, texts: Iterable[str], limit: int, what: str) -> list[Tokens]:
        """Tokenises the texts, stopping at the limit so that an enormous input is refused untokenised."""
        encoded = []
        total = 0
        for text in texts:
            require_within(total + self.tokenizer.min_tokens(text), limit, what, "Shorten it.")
            encoded.append(self.tokenizer.encode(f" {text}"))
            total += len(encoded[-1])
        require_within(total, limit, what, "Shorten it.")
        return encoded

    def _field(self, cue: str, text: str | None) -> Tokens:
        if text is None:
            return ()
        (tokens,) = self._encode_limited([text], self.spec.limits.path_tokens, "a question")
        return self.tokenizer.encode(cue) + tokens + self._delimiter

    def _pointer_branch(self, instructions: str | None, options: tuple[Option, ...]) -> _Branch:
        limit = self.spec.limits.path_tokens
        stem = [*self._field("Question:", instructions), *self.tokenizer.encode("Options:")]
        reads = []
        for option in self._encode_limited((text for _, text in options), limit, "a question"):
            stem += option + self._delimiter
            reads.append(len(stem) - 1)
        names = self._encode_limited((name for name, _ in options), limit, "a question")
        return _Branch(tuple(stem), tuple(reads), tuple(names))

    def _leaf_branch(self, instructions: str | None, options: tuple[Option, ...]) -> _Branch:
        limit = self.spec.limits.request_tokens
        texts = self._encode_limited((text for _, text in options), limit, "a question")
        return _Branch(
            self._field("Question:", instructions),
            option_names=tuple(self._encode_limited((name for name, _ in options), limit, "a question")),
            leaves=tuple(text + self._delimiter for text in texts),
        )

    def _noul_branch(self, instructions: str | None, yes: str | None, no: str | None) -> _Branch:
        return _Branch(
            self._field("Question:", instructions) + self._field("Yes if:", yes) + self._field("No if:", no)
        )


def _chain(
    root: Segment | None, parts: Iterable[Tokens], reusable: bool = False, owner: bytes = b""
) -> Segment:
    for part in parts:
        root = extend(root, part, (), reusable, owner)
    assert root is not None
    return root


def _ending_in_a_read(parent: Segment, tokens: Tokens, earlier_reads: Sequence[int] = ()) -> Segment:
    return extend(parent, tokens, [*earlier_reads, len(tokens) - 1])
