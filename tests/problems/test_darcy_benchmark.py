import torch

import distmono as dm
from distmono.problems import DarcyBenchmark


def test_samples_are_fine_solutions_at_every_few_points():
    fine = DarcyBenchmark(dm.Grid((25, 25)), stride=1).sample(40, 3)
    coarse = DarcyBenchmark(dm.Grid((9, 9)), stride=3).sample(40, 3)
    assert all(torch.equal(coarse[key], fine[key][:, ::3, ::3]) for key in "au")
    assert fine["a"].unique().tolist() == [3, 12]
    assert abs((fine["a"] == 12).double().mean() - 0.5) < 0.03
    a, u, flow = fine["a"], fine["u"], []
    for axis in (1, 2):
        faces = (a.narrow(axis, 0, 24) + a.narrow(axis, 1, 24)) / 2
        flow.append((faces * u.diff(dim=axis)).diff(dim=axis).narrow(3 - axis, 1, 23))
    assert (24**2 * sum(flow) + 1).abs().max() < 1e-3
