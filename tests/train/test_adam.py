import copy

import pytest
import torch

from cwkernels.train import adam


def run_optimizer(optimizer_class, weight_decay):
    generator = torch.Generator().manual_seed(0)
    parameters = [torch.ones(shape, requires_grad=True) for shape in [(40, 9), (3,)]]
    optimizer = optimizer_class(parameters, 0.1, (0.5, 0.999), weight_decay=weight_decay, fused=True)
    for step_index in range(12):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        if step_index in (0, 4):
            parameters[1].grad = None
        if step_index == 6:
            earlier_state = copy.deepcopy(optimizer.state_dict())
        if step_index == 9:
            optimizer.load_state_dict(earlier_state)
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()
    return parameters, optimizer.state_dict()["state"]


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize(("reference", "weight_decay"), [(torch.optim.Adam, 0), (torch.optim.AdamW, 0.3)])
def test_results_and_state_equal_torchs(monkeypatch, reference, weight_decay, has_kernel):
    if not has_kernel:
        monkeypatch.setattr(adam, "fused_adamw", None)
    actual, expected = (run_optimizer(each, weight_decay) for each in (adam.CpuAdamW, reference))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
