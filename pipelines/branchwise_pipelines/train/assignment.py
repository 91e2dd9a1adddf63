"""What the driver tells the workers."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from branchwise.model.tokens import TextEncoder
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.train.distributed import is_lead
from branchwise_pipelines.train.news import Note, Reached
from branchwise_pipelines.train.reward import Reward
from branchwise_pipelines.train.run_folder import RunFolder, Setup


@dataclass(frozen=True)
class Assignment:
    recipe: Recipe
    setup: Setup
    folder: RunFolder
    encoder: TextEncoder
    rewards: Mapping[str, Reward]
    news: Any
    """A Ray queue to the driver, so that no worker waits for MLflow."""
    will_evaluate: bool
    """Whether evaluation and the checks follow the training."""

    def tell(self, news: Note | Reached) -> None:
        if is_lead():
            self.news.put(news)

    def tell_and_wait(self, news: Reached) -> None:
        """Returns once the driver has taken this, and so has dealt with all that came before."""
        self.tell(news)
        while is_lead() and not self.news.empty():
            time.sleep(0.01)
