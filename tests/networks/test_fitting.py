import copy

import torch
from torch import nn

from distmono.networks import Schedule, optimise


def squared(network, x, y):
    return (network(x) - y).square().sum(1)


def task():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(32, 3)


def test_steps_are_those_of_torchs_adamw():
    network, x = task()
    reference, data = copy.deepcopy(network), (x, 5 * x[:, :2])
    schedule = Schedule(20, batch_size=32, learning_rate=0.02, weight_decay=0.3, checks=1)
    optimise(network, squared, data, data, schedule)
    optimiser = torch.optim.AdamW(reference.parameters(), betas=(0.9, 0.99), weight_decay=0.3)
    for step in range(1, 21):
        optimiser.param_groups[0]["lr"] = schedule.rate(step)
        optimiser.zero_grad()
        squared(reference, *data).mean().backward()
        nn.utils.clip_grad_norm_(reference.parameters(), schedule.clip)
        optimiser.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_the_best_state_by_validation_is_kept():
    network, x = task()
    before, validation = copy.deepcopy(network.state_dict()), (x, network(x).detach())
    assert optimise(network, squared, (x, x[:, :2]), validation, Schedule(30)) < 1e-12
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_the_seed_alone_decides_the_result():
    results = []
    for seed, callers in ((1, 10), (1, 11), (2, 10)):
        network, x = task()
        network.insert(1, nn.Dropout(0.1))
        state, data = torch.manual_seed(callers).get_state(), (x, x[:, :2])
        optimise(network, squared, data, data, Schedule(20, batch_size=8, seed=seed))
        assert torch.equal(torch.get_rng_state(), state)
        results.append(network[0].weight)
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
