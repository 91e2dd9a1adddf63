import asyncio

import pytest

from branchwise_serve.scheduler import Scheduler
from tiny import random_model, render


@pytest.fixture(scope="module")
def requests(backbone):
    """Equal in size. They share only the opening, which is too short to make room for a fourth."""
    questions = {"q": {"type": "noul", "instructions": "red"}}
    return render(
        random_model(backbone).renderer, [{"state": str(n), "questions": questions} for n in range(7)]
    )


def submit_all(scheduler, requests, cancel=()):
    async def run():
        tasks = [asyncio.create_task(scheduler.submit(request)) for request in requests]
        await asyncio.sleep(0)
        for index in cancel:
            tasks[index].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(run())


def test_waiting_requests_fill_passes_up_to_the_budget_in_order(requests):
    outcomes = submit_all(Scheduler(list, pack_tokens=3 * requests[0].forest_tokens), requests)
    assert [outcome.pack_requests for outcome in outcomes] == [3, 3, 3, 3, 3, 3, 1]
    assert [outcome.logits for outcome in outcomes] == requests


def test_a_request_over_the_budget_goes_alone(requests):
    assert [outcome.pack_requests for outcome in submit_all(Scheduler(list, 1), requests)] == [1] * 7


def test_a_failing_request_spares_its_pack_mates(requests):
    def compute(pack):
        if any(request is requests[2] for request in pack):
            raise MemoryError
        return pack

    outcomes = submit_all(Scheduler(compute, 10_000), requests)
    assert [isinstance(outcome, MemoryError) for outcome in outcomes] == [index == 2 for index in range(7)]


def test_a_cancelled_request_is_not_computed(requests):
    outcomes = submit_all(Scheduler(list, 10_000), requests, cancel=[1, 4])
    assert outcomes[0].pack_requests == 5
