"""A student's pass as a Ray task, which gives way to the endpoint and ends with it."""

import asyncio

import ray

from branchwise.cluster import session
from branchwise.cluster.ray_compat import ON_THE_HEAD
from branchwise_pipelines.retrain import Retraining
from branchwise_serve.settings import LearnSettings


def _work(name: str, settings: LearnSettings, has_new_teacher: bool) -> Retraining | None:
    if has_new_teacher:
        from branchwise_pipelines.retrain.start import start_learning

        start_learning(settings.teacher, settings.agreement, settings.student, settings.precision)
        return None
    from branchwise_pipelines.retrain.job import Given, retrain

    return retrain(name, Given())


async def run_pass(name: str, settings: LearnSettings, has_new_teacher: bool) -> Retraining | None:
    options = {
        "num_cpus": 0,
        "resources": ON_THE_HEAD,
        "runtime_env": {"env_vars": session.IN_THE_BACKGROUND},
    }
    task = ray.remote(max_calls=1, max_retries=0, **options)(_work).remote(name, settings, has_new_teacher)
    try:
        result: Retraining | None = await task
    except asyncio.CancelledError:
        ray.cancel(task, force=True)
        raise
    except ray.exceptions.RayError as error:
        raise session.unwrapped_error(error) or getattr(error, "cause", error) from None
    return result
