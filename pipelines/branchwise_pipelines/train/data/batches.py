"""A step's records become examples to run. All randomness is keyed by seed and step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from branchwise.contract.records import LabelledQuestion, Record
from branchwise.errors import TokenLimitError
from branchwise.model.rendering import Batch, Rendered, Renderer
from branchwise_pipelines.train.data.augment import Rewordings, reordered, shuffle_options, vary
from branchwise_pipelines.train.data.schedule import Step


@dataclass(frozen=True)
class Example:
    """A record as one step asks it, rendered into tokens."""

    row: int
    record: Record
    rendered: Rendered
    """The questions in `asked`, and then those in `copies`."""
    copies: Mapping[str, LabelledQuestion] = field(default_factory=dict)
    """Choices asked again with their options in another order."""

    @property
    def num_rendered(self) -> int:
        """The number of its rows of logits."""
        return len(self.rendered.outcome_counts)

    @property
    def asked(self) -> list[LabelledQuestion]:
        """The record's questions. Those of a conversation come once for each prefix."""
        return list(self.record.questions.values()) * self.record.num_prefixes


def list_rendered(pack: Sequence[Example]) -> list[Rendered]:
    return [example.rendered for example in pack]


def count_tokens(pack: Sequence[Example]) -> int:
    """Returns the number of tokens that one pass over the examples computes."""
    return Batch(list_rendered(pack)).tokens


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
        if not stage.permutation_weight:
            return plain
        copies = reordered(record, (seed, step.number, row), stage.permutation_share)
        if not copies:
            return plain
        again = renderer.as_listed.render(record.model_copy(update={"questions": copies}))
        return Example(row, record, plain.rendered.concat(again), copies)

    examples = []
    for row, record in zip(step.rows, records, strict=True):
        key = (seed, step.number, row)
        try:
            varied = vary(record, key, stage.augment, rewordings, renderer.spec, renderer.tokenizer)
            examples.append(example(row, varied))
        except TokenLimitError:  # it only just fitted
            examples.append(example(row, record))
    return examples
