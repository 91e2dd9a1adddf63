"""An exact fit hands the driver the vectors that the trained model gives."""

import numpy as np
import pytest

from branchwise.loading.topics import state_encoder
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.train.driver.launch import train
from branchwise_pipelines.train.driver.setup import open_run
from toy_task import write_toy_recipe


@pytest.mark.slow
@pytest.mark.parametrize("stages", ["[{steps: 1}]", "[{tune: head}, {tune: lora, steps: 3}]"])
def test_they_are_the_last_weights_vectors(cluster, backbone_of, tmp_path, stages):
    path = write_toy_recipe(tmp_path, backbone_of("bert"), rows=100)
    recipe = load_recipe(path, ["train.workers=1", f"train.stages={stages}"])
    with open_run(recipe, None, None, will_evaluate=False) as opened:
        draft, vectors = train(recipe, *opened, will_evaluate=False)
        with draft.opened() as model:
            expected = state_encoder(model.engine())(list(vectors))
        trained = opened[0].setup().fetch_dataset().records("train")
    assert vectors.keys() >= {record.state for _, record in trained}
    np.testing.assert_allclose(list(vectors.values()), expected, atol=1e-5)
