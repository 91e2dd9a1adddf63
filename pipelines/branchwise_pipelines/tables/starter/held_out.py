"""How many rows a starter recipe holds out, and which answers are rare."""

import json
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from branchwise.formats.dataset import SPLITS
from branchwise.lifecycle.policy import load_policy
from branchwise.rows.values import TRUTH
from branchwise_pipelines.recipe.schema import RecipePromises, Splits
from branchwise_pipelines.tables.starter.mapping import name_questions
from branchwise_pipelines.tables.starter.questions import guess_question
from branchwise_pipelines.tables.starter.roles import Roles
from branchwise_pipelines.tables.starter.sample import TableSample

MIN_ROWS_FOR_FOUR_SPLITS = 200
MIN_ROWS_FOR_A_TEST = 1000
MAX_ROWS_TO_CROSS_VALIDATE = 5000
MAX_ROWS_TO_CROSS_VALIDATE_IF_RARE = 50_000
MAX_ROWS_WITHOUT_CALIBRATION = 20_000
SHARE_OF_MANY = 0.06
MAX_SHARE = 0.2
MAX_HELD_OUT = 3000
# Of a rare answer in one split. It takes 29 to show a recall of 0.9 with 95% confidence, even with no miss.
MIN_RARE_ROWS = 50
MIN_TO_PROMISE = 35
MAX_PROMISED_SHARE = 0.4
# An answer is rare below this part of an even share. In a long menu, some answer always is.
RARE = 0.2
MAX_ANSWERS = 20


class RareAnswer(NamedTuple):
    question: str
    answer: str
    share: float

    def advise(self, model: str, rows: int, splits: Mapping[str, Any], is_exact: bool) -> str:
        """Returns the way to a promise of its recall, or says that the rows are too few for one."""
        question, answer = self.question, self.answer
        if not (question + answer).isprintable():
            question, answer = "QUESTION", "ANSWER"
        target = shlex.quote(f"{question}={answer}:0.9")
        command = f"follow `run` with `branchwise thresholds models:/{model}/1 --min-recall {target}`"
        fact = (
            f"{self.answer!r} is a rare answer to {self.question!r}, at {self.share:.1%} of the rows, so "
            "accuracy will say little about it."
        )
        cases = self.share * rows
        if cases * (splits["test"] + is_exact * splits["validation"]) >= MIN_TO_PROMISE:
            return f"{fact} For a promise that 90% of it is caught, {command}."
        if "cross_validate" not in splits:
            cases *= 2 / 3  # the temperature takes the rest
        if cases * MAX_PROMISED_SHARE < MIN_TO_PROMISE:
            more = math.ceil(rows * (MIN_TO_PROMISE / MAX_PROMISED_SHARE / cases - 1))
            return (
                f"{fact} To catch about 90% of it, {command}. That is only an estimate: a promise takes "
                f"about {more:,} more labelled rows."
            )
        share = min(MAX_PROMISED_SHARE, max(RecipePromises().share, _round_up(MIN_RARE_ROWS / cases)))
        promises = json.dumps({"min_recall": {question: {answer: 0.9}}, "share": share}, ensure_ascii=False)
        return (
            f"{fact} For a promise that 90% of it is caught, hold out {share:.0%} of the rows with "
            f"`branchwise run RECIPE {shlex.quote(f'promises={promises}')}`. For only an estimate, {command}."
        )


def _count_answers(sample: TableSample, roles: Roles) -> Iterator[tuple[str, Mapping[str, int]]]:
    """Yields each question's id, with how often it has each answer."""
    by_question: dict[str, Counter[str]] = defaultdict(Counter)
    for record in sample.records:
        for name, question in record["questions"].items():
            if isinstance(question, dict) and isinstance(label := question.get("label"), str | bool):
                by_question[name][label if isinstance(label, str) else str(label).lower()] += 1
    yield from by_question.items()
    if roles.verdict and roles.says_yes_or_no:
        yield "applies", {"true": roles.verdict.labels["accept"], "false": roles.verdict.labels["reject"]}
        return
    for column, name in zip(roles.labels, name_questions(roles.labels), strict=True):
        settings = guess_question(column).settings
        renamed = settings.get("label_map", {})
        if column.tags:
            for tag, count in zip(column.tags.names, column.tags.counts, strict=True):
                rest = column.filled + column.empty_lists - count
                yield f"{name}_{renamed.get(tag, tag)}", {"true": count, "false": rest}
        elif "bins" not in settings:
            counts: Counter[str] = Counter()
            for key, count in column.labels.items():
                if not (key == "-1" and column.marks_gaps_with_minus_one):
                    is_noul = settings["type"] == "noul"
                    counts[
                        str(TRUTH[key]).lower() if is_noul else renamed.get(key, column.spellings[key])
                    ] += count
            yield name, counts


def find_rare_answers(sample: TableSample, roles: Roles) -> list[RareAnswer]:
    """Returns the rarest answer of each question that has a rare one, the rarest first."""
    found = []
    for question, counts in _count_answers(sample, roles):
        answer = min(counts, key=counts.__getitem__)
        share = counts[answer] / sum(counts.values())
        if len(counts) <= MAX_ANSWERS and 0 < share < RARE / len(counts):
            found.append(RareAnswer(question, answer, share))
    return sorted(found, key=lambda rare: rare.share)


def _round_up(share: float) -> float:
    digits = 1 - math.floor(math.log10(share))
    return round(math.ceil(round(share * 10**digits, 6)) / 10**digits, digits)


def choose_splits(
    rows: int, rare_share: float | None, has_test: bool, is_exact: bool
) -> tuple[dict[str, Any], list[str]]:
    """Returns the recipe's `splits` and the reasons. An exact fit is cheap enough to repeat for each fold."""
    shares: dict[str, Any] = {split: getattr(Splits(), split) for split in SPLITS[1:]}
    reasons = []
    if rows > MAX_ROWS_TO_CROSS_VALIDATE:
        shares |= {"validation": SHARE_OF_MANY, "calibration": SHARE_OF_MANY}
        shares = {split: min(share, _round_up(MAX_HELD_OUT / rows)) for split, share in shares.items()}
        reasons.append("some hundreds or thousands of rows are enough to judge by")
    needed = _round_up(MIN_RARE_ROWS / (rare_share * rows)) if rare_share else 0
    is_too_rare = needed > shares["calibration"]
    if is_exact and rows <= (
        MAX_ROWS_TO_CROSS_VALIDATE_IF_RARE if is_too_rare else MAX_ROWS_TO_CROSS_VALIDATE
    ):
        test = 0 if has_test or rows < MIN_ROWS_FOR_A_TEST or needed > shares["test"] else shares["test"]
        why = "cross-validation judges every training row, so none is set aside for that"
        if rows < (floor := load_policy().at_least.questions or 0):
            why += f". `models promote` needs {floor} answers, or else --data or --force"
        return {"validation": 0, "calibration": 0, "test": test, "cross_validate": "true"}, [why]
    if rows < MIN_ROWS_FOR_FOUR_SPLITS:
        why = "there are too few rows for four splits, so `models promote` will need --data or --force"
        return {"validation": 0, "calibration": MAX_SHARE, "test": MAX_SHARE}, [why]
    # Rows of one group stay together, so a split that only averages the gate's floor may fall short.
    for split, min_rows in load_policy().at_least.by_split().items():
        if (share := math.ceil(150 * min_rows / rows) / 100) > max(0.01, shares[split]):
            shares[split] = share
            reasons = ["smaller splits would be too few for `models promote`"]
    if is_too_rare:
        shares = {split: max(share, min(needed, MAX_SHARE)) for split, share in shares.items()}
        reasons = ["smaller splits would hold too little of a rare answer"]
    elif is_exact and rows <= MAX_ROWS_WITHOUT_CALIBRATION:
        shares |= {"calibration": 0, "cross_validate": "true"}
        reasons.append("cross-validation gives the temperature")
    return shares | ({"test": 0} if has_test else {}), reasons
