"""Fine-tuning on Ray Train with DeepSpeed."""

from typing import Any

from branchwise.contract.results import Result
from branchwise.lifecycle.report.sentences import describe_questions
from branchwise.lifecycle.results.evaluation import Evaluation


class TrainResult(Result):
    """The checkpoint that training made, with its metrics on the validation sample."""

    checkpoint: str
    """Where the uncalibrated checkpoint is."""
    dataset: str
    """Where the data set is."""
    run_id: str
    """The id of the MLflow run, which `--resume` takes."""
    steps: int
    """The number of steps taken."""
    kept_step: int
    """The step whose weights were kept."""
    validation_loss: float | None = None
    """That step's cross-entropy on the validation sample."""
    validation_reward: float | None = None
    """That step's mean reward, in a `feedback` or `reward` stage."""
    validation_accuracy: float | None = None
    """That step's accuracy on the validation sample."""
    validation_agreement: float | None = None
    """That step's agreement with a teacher, on the sample's questions that have no real label."""


class RunResult(Evaluation):
    """The new version, with its metrics on the test split."""

    checkpoint: str
    """Where the calibrated checkpoint is."""
    dataset: str
    """Where the data set is."""
    run_id: str
    """The id of the MLflow run, which `--resume` takes."""
    failed_rules: list[str]
    """The rules of the default policy that the version fails on its validation records."""
    promoted: bool | None = None
    """If the recipe has `promote_to`, whether the policy let the version take that alias."""

    def summary(self) -> list[str]:
        """Returns the sentences on each question, and then the verdict."""
        lines = list(describe_questions(self))
        if self.failed_rules:
            return [*lines, f"The gate refuses {self.model}:", *(f"  {rule}" for rule in self.failed_rules)]
        caveat = ", on its agreement with the teacher alone" if self.agreement_with else ""
        return [*lines, f"{self.model} passes the gate{caveat}."]

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """What a notebook shows, in place of every field."""
        printer.text("\n".join([*self.summary(), f"The report is {self.report}"]))
