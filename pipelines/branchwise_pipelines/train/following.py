"""The workers' news, as the driver shows and logs it."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack

from tqdm import tqdm

from branchwise import runtime
from branchwise_pipelines.train.news import Note, Reached
from branchwise_pipelines.train.tracking import Curves

_BAR = "{desc} {percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"

logger = logging.getLogger(__name__)


def follow(news: Iterable[Note | Reached], num_steps: int, curves: Curves) -> None:
    bar, validation, interval = None, "", runtime.progress_interval()
    with ExitStack() as stack:
        for item in news:
            if isinstance(item, Note):
                with tqdm.external_write_mode():
                    logger.log(item.level, "%s", item.text)
                continue
            if bar is None:  # made late, so that the time left does not count the workers' start
                bar = tqdm(
                    desc=item.doing,
                    total=num_steps,
                    initial=item.step,
                    bar_format=_BAR,
                    mininterval=interval,
                    miniters=1,
                )
                stack.enter_context(bar)
            if metrics := item.metrics:
                curves.add(item.step, metrics)
                if "validation.loss" in metrics:
                    validation = f" (validation {metrics['validation.loss']:.3f})"
                if "validation.reward" in metrics:
                    validation = f" (validation reward {metrics['validation.reward']:.3f})"
                rate = metrics["train.tokens_per_second"]
                speed = f"{rate:,.0f} tokens/s" if rate else "on stored states"
                bar.set_postfix_str(f"loss {metrics['train.loss']:.3f}{validation}, {speed}", refresh=False)
            bar.set_description_str(item.doing, refresh=False)
            bar.update(item.step - bar.n)
