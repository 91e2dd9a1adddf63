"""A step's records become examples to run. All randomness is keyed by seed and step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from branchwise.contract.records import LabelledQuestion, Record
from branchwise.errors import TokenLimitError
from branchwise.model.forest import Forest
from branchwise.model.render import Rendered, RenderedQuestion, Renderer
from branchwise_pipelines.train.augment import Rewordings, reordered, shuffle_options, vary
from branchwise_pipelines.train.schedule import Step


@dataclass(frozen=True)
class Example:
    row: int
    record: Record
    rendered: Rendered
    """The questions in `asked`, and then those in `copies`."""
    copies: Mapping[str, LabelledQuestion] = field(default_factory=dict)
    """Choices asked again with their options in another order."""

    @property
    def asked(self) -> list[LabelledQuestion]:
        """Of a conversation, once for each prefix."""
        return list(self.record.questions.values()) * self.record.num_prefixes


def questions_of(pack: Sequence[Example]) -> list[RenderedQuestion]:
    return [question for example in pack for question in example.rendered.questions]


def forest_of(pack: Sequence[Example]) -> Forest:
    return Forest(path for example in pack for path in example.rendered.paths)


def plain_example(row: int, record: Record, renderer: Renderer) -> Example:
    return Example(row, record, renderer.render_record(record))


def make_examples(
    records: Sequence[Record], step: Step, renderer: Renderer, seed: int, rewordings: Rewordings
) -> list[Example]:
    stage = step.stage

    def example(row: int, record: Record) -> Example:
        if stage.shuffle_options:
            shuffle_options(record, seed, step.number)
        plain = plain_example(row, record, renderer.as_listed if stage.shuffle_options else renderer)
        if not (
            stage.permutation_weight
            and (copies := reordered(record, (seed, step.number, row), stage.permutation_share))
        ):
            return plain
        again = renderer.as_listed.render(record.model_copy(update={"questions": copies}))
        questions = [*plain.rendered.questions, *again.questions]
        tokens = forest_of([plain]).add(again.paths).num_tokens
        return Example(row, record, Rendered(questions, plain.rendered.usage_tokens, tokens), copies)

    examples = []
    for row, record in zip(step.rows, records, strict=True):
        key = (seed, step.number, row)
        try:
            examples.append(
                example(row, vary(record, key, stage.augment, rewordings, renderer.spec, renderer.encoder))
            )
        except TokenLimitError:  # it only just fitted
            examples.append(example(row, record))
    return examples
