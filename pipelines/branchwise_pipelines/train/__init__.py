"""Fine-tuning on Ray Train with DeepSpeed."""

from branchwise.lifecycle.results import Evaluation, Result


class TrainResult(Result):
    """The checkpoint that training made, with its metrics on the validation sample."""

    checkpoint: str
    dataset: str
    run_id: str
    steps: int
    kept_step: int
    validation_loss: float | None = None
    validation_reward: float | None = None
    validation_accuracy: float | None = None


class RunResult(Evaluation):
    """The new version, with its metrics on the test split."""

    checkpoint: str
    dataset: str
    run_id: str
    failed_rules: list[str]
    promoted: bool | None = None
