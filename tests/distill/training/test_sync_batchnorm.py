import copy

import pytest
import torch
from torch import nn

from distill.training.sync_batchnorm import SyncBatchNorm, convert_sync_batchnorm


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"momentum": None}, {"track_running_stats": False}], ids=str
)
def test_one_rank_matches_torch_batch_norm(options):
    torch.manual_seed(0)
    reference = nn.BatchNorm2d(3, **options)
    for parameter in reference.parameters():
        nn.init.normal_(parameter)
    layer = copy.deepcopy(reference)
    convert_sync_batchnorm(layer)
    assert isinstance(layer, SyncBatchNorm)
    for _ in range(2):
        features, output_gradient = (torch.randn(4, 3, 5, 5) * 3 + 2).requires_grad_(), torch.randn(4, 3, 5, 5)
        actual, expected = layer(features), reference(features)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            torch.autograd.grad(actual, [features, *layer.parameters()], output_gradient),
            torch.autograd.grad(expected, [features, *reference.parameters()], output_gradient),
        )
    torch.testing.assert_close(layer.state_dict(), reference.state_dict())
