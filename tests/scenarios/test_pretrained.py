"""Where learning is the point: the demo as shipped, on the pretrained backbone."""

import pytest

from branchwise_pipelines import demo


@pytest.mark.slow
def test_the_demo_passes_the_gate_and_answers_each_question_well_on_held_out_phrasings(cluster):
    from branchwise_pipelines.run import run_recipe

    result = run_recipe(demo.prepare())
    accuracies = {kind: metrics["accuracy"] for kind, metrics in result.dump()["types"].items()}
    assert set(accuracies) == {"choice", "score", "noul"}
    assert min(accuracies.values()) >= 0.85, accuracies
    assert not result.failed_rules
