"""Where learning is the point: the demo as shipped, on the pretrained backbone."""

import pytest

from branchwise_pipelines import demo


@pytest.mark.slow
def test_the_demo_beats_the_majority_answer_on_held_out_phrasings(cluster):
    from branchwise_pipelines.run import run_recipe

    types = run_recipe(demo.prepare()).dump()["types"]
    assert set(types) == {"choice", "score", "noul"}
    for kind, metrics in types.items():
        print(kind, metrics["accuracy"], metrics["majority"])
        assert metrics["accuracy"] > metrics["majority"] + 0.1
