import pytest
import torch

from branchwise_pipelines.train.worker import onednn
from tiny import gradients, random_model, random_requests, render


@pytest.mark.parametrize("tunes_everything", [False, True])
def test_gradients_equal_those_of_stock_layers(backbone_of, tunes_everything):
    model = random_model(backbone_of("qwen2"))  # it has biases
    if tunes_everything:
        model.backbone.requires_grad_(True)
    batch = render(model.renderer, random_requests(0))
    expected = gradients(model, model(batch))
    onednn.install(model.backbone)
    assert not any(type(module) is torch.nn.Linear for module in model.backbone.modules())
    assert (gradients(model, model(batch)) - expected).norm() < 1e-4 * expected.norm()
