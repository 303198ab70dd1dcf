from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono import files
from distmono.mixture.training import node
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare
from distmono.networks import Blueprint, RelativeLoss, Schedule, Space, optimise
from distmono.networks.optimiser import orthogonalised
from distmono.networks.stacking import Member, optimise_stack
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import Stacking, StagedFit, stacked


def test_a_leaf_is_the_same_whichever_others_share_its_stack(tmp_path, monkeypatch):
    data, sizes = dm.Burgers(dm.Grid(32, "periodic")).sample(600, 0), []
    options = {"rank": 7, "output_rank": 9, "width": 36}
    settings = MixtureSettings(leaves=4, expert="coefficient", options=options, steps=60)
    candidates = prepare(data, settings, str(tmp_path))

    def counted(members, *rest):
        sizes.append(len(members))
        return optimise_stack(members, *rest)

    monkeypatch.setattr(node, "optimise_stack", counted)
    experts = []
    for workers in (1, 2, 5):
        for piece in stacked(node.stage_fits(candidates.fits), workers):
            piece.run(torch.device("cpu"))
        experts.append([files.read_tensors(fit.expert_file) for fit in candidates.fits])
        files.remove(files.join(candidates.folder, "experts"))
    assert (sizes[0], sum(sizes[1:3]), sizes[3:]) == (5, 5, [1] * 5)
    torch.testing.assert_close(experts[1:], [experts[0]] * 2, atol=1e-5, rtol=0)
    files.remove(candidates.fits[2].evidence_file)
    candidates.train(LocalRunner())
    assert files.listdir(files.join(candidates.folder, "experts")) == ["2.safetensors"]


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 9))
def test_stacks_hold_each_fit_once_and_keep_every_worker_busy(count, workers, most):
    ran = []
    together = Stacking(lambda members, _: ran.append(members), None, most)
    fits = [StagedFit(str(n), None, n % 7, replace(together, member=n)) for n in range(count)]
    for piece in stacked(fits, workers):
        piece.run(None)
    assert sorted(n for stack in ran for n in stack) == list(range(count))
    assert len(ran) >= min(count, workers)
    assert max(map(len, ran)) <= most


def test_long_fits_are_stacked_together_so_that_two_workers_end_alike():
    costs = [16, *[11] * 4, *[5] * 16]
    fits = [StagedFit("", None, cost, Stacking(print, None, 40)) for cost in costs]
    stacks = [[fit.cost for fit in piece.fits] for piece in stacked(fits, 2)]
    assert sorted(stacks) == [[5] * 16, [16, 11, 11, 11, 11]]


@pytest.mark.parametrize("muon", [False, True])
def test_a_stack_takes_the_steps_of_the_plain_loop_on_whole_functions(muon):
    space, generator = Space(dm.Grid((5, 6)), 2), torch.Generator().manual_seed(0)
    data = [torch.randn(32, *space.shape, generator=generator) for _ in range(2)]
    loss = RelativeLoss(space, torch.rand(5, 6, generator=generator) > 0.2, slopes=0.5)
    schedule = Schedule(12, 32, 1e-2, checks=1, muon=muon, emphasis=0.5)
    options = {"rank": 6, "output_rank": 5, "width": 32, "depth": 1}
    ours, plain = (Blueprint("coefficient", space, space, options).build() for _ in range(2))
    for network in (ours, plain):
        network.adapt(*data)
    before = float(loss(plain, *data).mean().detach())
    ((_, found),) = optimise_stack([Member.of(ours, loss, data, data, schedule)])
    assert found == pytest.approx(optimise(plain, loss, data, data, schedule), rel=1e-4)
    assert found < before
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


def test_the_loss_adds_the_relative_error_of_the_slopes():
    t = dm.Grid(201).points(0).float()
    y, wiggle = (1 + t)[None, None], 0.01 * torch.sin(10 * torch.pi * t)
    values, both = (
        RelativeLoss(Space(dm.Grid(201)), None, s)(lambda x: x, y + wiggle, y) for s in (0, 2)
    )
    assert float(values) == pytest.approx(0.01 / 2**0.5 / (7 / 3) ** 0.5, rel=0.01)
    # The label's slope is under the floor, of a hundredth of its size per cell.
    assert float(both - values) == pytest.approx(
        2 * 0.1 * torch.pi / 2**0.5 / (2 * (7 / 3) ** 0.5), rel=0.02
    )


@pytest.mark.parametrize("shape", [(6, 40), (48, 24)])
def test_newton_schulz_comes_near_the_polar_factor(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalised(matrices) - left @ right, 2).max() < 0.35
