"""What the driver tells the workers."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from branchwise.model.tokenizer import SafeTokenizer
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.messages import Encoded, Notice, StepReport
from branchwise_pipelines.train.ranks import is_lead
from branchwise_pipelines.train.reward import Reward
from branchwise_pipelines.train.run_folder import RunFolder, Setup


@dataclass(frozen=True)
class TrainingJob:
    """All that a worker needs to train, and its way to report to the driver."""

    recipe: Recipe
    setup: Setup
    folder: RunFolder
    tokenizer: SafeTokenizer
    rewards: Mapping[str, Reward]
    will_evaluate: bool
    """Whether evaluation and the checks follow the training."""
    reports: Any = None
    """A Ray queue to the driver, so that no worker waits for MLflow. Each attempt has its own."""

    def tell(self, report: Notice | StepReport | Encoded) -> None:
        if is_lead():
            self.reports.put(report)

    def tell_and_wait(self, report: StepReport) -> None:
        """Returns once the driver has taken this, and so has dealt with all that came before."""
        self.tell(report)
        while is_lead() and not self.reports.empty():
            time.sleep(0.01)
