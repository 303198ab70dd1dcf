"""A family's model in time: it serves unseen signals, and its estimate holds against the mesh."""

import math

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import distmono as dm
from distmono.backends import Backend, for_device
from distmono.cli import main
from distmono.job import stages
from distmono.job.config import Config
from distmono.reduced.training import CoarseSettings
from distmono.reduced.transient.training import train_transient
from distmono.solvers.stepping.schedule import Timetable
from distmono.work.local_runner import LocalRunner

DT, RTOL = 0.005, 1e-3
TIMES = DT * np.arange(1, 41)
SIGNALS = {
    "constant": None,
    "smooth": lambda t: math.sin(40 * t) ** 2,
    "pulse": lambda t: 1.0 * (0.021 < t < 0.033),
    "rough": lambda t: math.sin(1e5 * t**2),
}


def line(n):
    """The stiffness, mass and convection of linear elements on n inner nodes."""
    h, options = 1 / (n + 1), {"offsets": [-1, 0, 1], "shape": (n, n)}
    rows = [-1 / h, 2 / h, -1 / h], [h / 6, 4 * h / 6, h / 6], [-0.5, 0, 0.5]
    return [sp.diags_array(row, **options) for row in rows]


def flow_meter(**options):
    """A heater between two sensors. Their small difference in temperature measures the flow."""
    (kx, mx, cx), (ky, my, _) = line(21), line(9)
    terms = [sp.kron(kx, my), sp.kron(mx, ky), sp.kron(cx, my)]
    heater, before, after = np.eye(189)[[10 * 9 + 4, 7 * 9 + 4, 13 * 9 + 4]]
    options = {"outputs": after - before, "capacity": sp.kron(mx, my)} | options
    return dm.Family(terms, heater, ranges=[(0.3, 1), (0.1, 0.4), (0.1, 8)], **options)


def trained(family, folder, **options):
    """A model in time alone, which takes less time than `fit_coarse`."""
    chosen = CoarseSettings.of(**{"dt": DT, "duration": 0.2, "rtol": RTOL, "leaves": 1} | options)
    return dm.Model(None, family, [train_transient(family, chosen, LocalRunner(), str(folder))])


@pytest.fixture(scope="module")
def meter(tmp_path_factory):
    family, folder = flow_meter(), tmp_path_factory.mktemp("meter") / "model"
    options = {"rtol": RTOL, "leaves": 4, "samples": 512, "uniform_start": True}
    dm.fit_coarse(family, dt=DT, duration=0.2, **options).save(folder)
    return dm.load(folder)


def gaps(found, wanted):
    axes = tuple(range(1, wanted.ndim))
    return np.sqrt((abs(found - wanted) ** 2).sum(axes) / (abs(wanted) ** 2).sum(axes))


def checked(model, weights, u0=0.0, times=TIMES, rtol=RTOL, **options):
    """Hold a run with the model against the mesh, and return the share that the model answered."""
    system, options = model.problem.system(weights), {"dt": DT, "field": False} | options
    run = dm.evolve(system, u0, times, model=model, rtol=rtol, **options)
    mesh = dm.evolve(system, u0, times, rtol=1e-10, **options)
    errors = [] if run.outputs is None else [gaps(run.outputs, mesh.outputs)]
    if run.u is not None:
        errors.append(gaps(run.u.swapaxes(0, 1), mesh.u.swapaxes(0, 1)))
    assert run.converged.all()
    assert (run.error <= rtol).all()
    assert (np.max(errors, 0) <= run.error + 1e-7).all()
    return np.char.startswith(run.method, "transient").mean()


def drawn(model, count=24, seed=1):
    return model.problem.draw(count, seed)["weights"].numpy()


@pytest.mark.parametrize("signal", SIGNALS)
def test_unseen_signals_are_answered_within_their_estimates(meter, signal):
    assert checked(meter, drawn(meter), signal=SIGNALS[signal]) > 0.9


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([0.3, 0.6, 1.7, 8]), st.floats(-7, -2), st.floats(0, 3))
def test_the_estimate_holds_for_other_steps_times_and_tolerances(meter, seed, ratio, digits, speed):
    times = np.sort(np.random.default_rng(seed).choice(TIMES, 3))
    options = {"dt": ratio * DT, "rtol": 10**digits, "signal": lambda t: math.cos(10**speed * t)}
    checked(meter, drawn(meter, 8, seed), times=times, **options)


def test_other_steps_are_served_as_far_as_training_resolved_them(meter):
    weights = drawn(meter, 8)
    assert checked(meter, weights, times=[0, 0.013, 0.1, 0.2], dt=3 * DT) == 1
    assert checked(meter, weights, dt=0.6 * DT) == 1
    assert checked(meter, weights, times=[0.01], dt=DT / 4) == 0
    assert checked(meter, weights, times=[0.1, 0.4]) == 0


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    """A flow meter in one dimension, whose reading after a pulse fades and changes sign."""
    stiffness, mass, flow = line(99)
    before, heater, after = np.eye(99)[[39, 49, 59]]
    options = {"ranges": [(0.1, 1), (0.1, 5)], "outputs": after - before, "capacity": mass}
    family = dm.Family([stiffness, flow], heater, **options)
    options = {"dt": 0.01, "duration": 0.5, "rtol": 1e-4, "leaves": 2, "samples": 512}
    return trained(family, tmp_path_factory.mktemp("channel"), **options)


@pytest.mark.parametrize("first", [30, 50])
def test_the_estimate_holds_if_only_the_tail_of_a_pulse_is_asked_for(channel, first):
    options = {"times": 0.01 * np.arange(first, 51), "dt": 0.01, "signal": lambda t: t < 0.015}
    assert checked(channel, drawn(channel, 48), rtol=1e-4, **options) > 0.5


def test_shorter_steps_under_the_roughest_signal_meet_rtol(channel):
    system, times = channel.problem.system(drawn(channel, 48)), np.linspace(0, 0.5, 51)
    options = {"dt": 0.005, "signal": lambda t: math.cos(math.pi * t / 0.005), "field": False}
    run = dm.evolve(system, 0, times, model=channel, rtol=1e-4, **options)
    assert gaps(run.outputs, dm.evolve(system, 0, times, **options).outputs).max() < 1e-4
    assert np.char.startswith(run.method, "transient").any()


def test_an_estimate_that_would_underflow_is_not_trusted(meter):
    system = meter.problem.system(drawn(meter, 4))
    options = {"dt": DT, "signal": lambda t: 1e-200, "rtol": RTOL, "field": False}
    assert set(dm.evolve(system, 0, TIMES, model=meter, **options).method) == {"factors"}


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, 20))
def test_a_refined_timetable_takes_the_same_steps(spans, parts):
    coarse = Timetable.of(0.1 * np.cumsum(spans), 0.07)
    fine, places = coarse.refined(parts)
    assert np.array_equal(fine.times[places], coarse.times)
    assert np.array_equal(fine.counts.cumsum()[places], coarse.counts.cumsum())
    assert fine.stage_times() == pytest.approx(coarse.stage_times())
    assert fine.counts.max() <= math.ceil(coarse.steps / parts)


def test_strangers_are_run_on_the_mesh(meter):
    weights = drawn(meter, 8)
    assert checked(meter, weights, capacity=meter.problem.capacity) == 1
    assert checked(meter, weights, capacity=2 * meter.problem.capacity) == 0
    assert checked(meter, weights, rtol=1e-9) == 0
    other = flow_meter(capacity=2 * meter.problem.capacity).system(weights)
    assert set(dm.evolve(other, 0, TIMES, dt=DT, model=meter, rtol=0.1).method) == {"factors"}
    weights[:2, 2], weights[2:4, 0] = [40, -3], 0.01
    assert checked(meter, weights) == 0.5


def test_a_uniform_or_steady_start_is_served_and_any_other_is_not(meter):
    weights, signal = drawn(meter, 8), SIGNALS["smooth"]
    steady = dm.solve(meter.problem.system(weights), rtol=1e-12).u
    assert checked(meter, weights, 3 * steady, signal=signal) == 1
    assert checked(meter, weights, 0.5, signal=signal) > 0.8
    assert checked(meter, weights, np.eye(189)[6 * 9 + 4], signal=signal) == 0


def test_the_model_serves_steady_solves_too(meter):
    found = dm.solve(meter.problem.system(drawn(meter)), model=meter, rtol=RTOL, field=False)
    assert np.char.startswith(found.method, "coarse").all()
    assert meter.info()["accelerators"]["transient"]["dt"] == DT


def test_gradients_of_the_model_match_those_of_the_mesh(meter):
    def slopes(**options):
        weights, size = torch.tensor(drawn(meter, 2), requires_grad=True), torch.ones(())
        system, size = meter.problem.system(weights), size.double().requires_grad_()
        run = dm.evolve(
            system, 0, TIMES[:8], dt=DT, signal=lambda t: size * t, field=False, **options
        )
        return run.method, torch.autograd.grad(run.outputs.square().sum(), [weights, size])

    (method, found), (_, wanted) = slopes(model=meter, rtol=RTOL), slopes()
    assert np.char.startswith(method, "transient").all()
    for own, exact in zip(found, wanted, strict=True):
        assert (own - exact).norm() < 0.01 * exact.norm()


def test_a_complex_family_with_two_loads_and_no_outputs_gives_fields(tmp_path):
    stiffness, mass, _ = line(60)
    loads = np.c_[np.eye(60)[9], 1e6 * np.linspace(0, 1, 60)]
    ranges = [(0.5, 2), (0, 0.3), (1, 2), (0, 1e-7)]
    model = trained(
        dm.Family([stiffness, 1j * stiffness], loads, ranges=ranges, capacity=mass), tmp_path
    )
    assert checked(model, drawn(model, 8), signal=lambda t: [1j * t, t < 0.1], field=True) == 1


def test_steps_that_the_maximum_principle_changes_are_not_left_to_a_linear_model(tmp_path):
    stiffness, _, _ = line(40)
    f, outputs = np.c_[stiffness.sum(1), np.zeros(40)], np.eye(40)[[0, 3]]
    options = {"ranges": [(1, 1), (0, 1), (1, 1), (0, 1)], "outputs": outputs, "capacity": 2e-3}
    model = trained(dm.Family([stiffness, sp.eye_array(40) / 41], f, **options), tmp_path)
    assert checked(model, drawn(model, 8)) == 0
    assert checked(model, drawn(model, 8), signal=SIGNALS["pulse"]) == 0
    assert checked(model, drawn(model, 8), signal=lambda t: math.sin(7 * t) ** 2) == 1


def test_rows_without_mass_are_served_and_an_inconsistent_start_is_not(tmp_path):
    stiffness, mass, _ = line(40)
    inner = sp.diags_array(1.0 * (np.arange(40) > 0))
    terms, f = [sp.eye_array(40) - inner, inner @ stiffness], np.eye(40)[0]
    options = {
        "ranges": [(1, 1), (0.1, 1)],
        "outputs": np.eye(40)[[0, 5]],
        "capacity": inner @ mass,
    }
    model, times = trained(dm.Family(terms, f, **options), tmp_path), np.append(0, TIMES)
    assert checked(model, drawn(model, 8)) == 1
    assert checked(model, drawn(model, 8), times=times, signal=SIGNALS["smooth"]) == 1
    assert checked(model, drawn(model, 8), times=times) == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_the_kernel_of_the_recurrence_matches_its_reference(dtype):
    random, kept = torch.Generator().manual_seed(0), np.arange(6) % 3 > 0
    shapes = (3, 7, 7), (3, 2, 7), (6, 2), (3, 7)
    inputs = [torch.randn(shape, dtype=dtype, generator=random) for shape in shapes]
    found = for_device(torch.device("cpu")).recur(*inputs, kept)
    torch.testing.assert_close(found, Backend.recur(*inputs, kept))


@pytest.mark.parametrize(
    ("capacity", "options", "message"),
    [
        (None, {"dt": 0.1, "duration": 1}, "capacity="),
        (1, {"dt": 0.1}, "both dt and duration"),
        (1, {"uniform_start": True}, "both dt and duration"),
        (1, {"dt": 2, "duration": 1}, "times dt"),
    ],
)
def test_settings_that_cannot_give_a_model_in_time_are_refused(capacity, options, message):
    with pytest.raises(dm.InputError, match=message):
        dm.fit_coarse(flow_meter(capacity=capacity), **options)


def test_a_job_trains_in_time_and_the_command_uses_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stiffness, mass, flow = line(30)
    arrays = {"K": stiffness, "V": flow, "M": mass, "f": np.eye(30)[9], "C": np.eye(30)[[20]]}
    scipy.io.savemat("rod.mat", arrays)
    options = {"matrices": ["rod.mat:K", "rod.mat:V"], "ranges": [[1, 2], [0, 3]]}
    options |= {"f": "rod.mat:f", "outputs": "rod.mat:C", "capacity": "rod.mat:M"}
    coarse = {"dt": 0.01, "duration": 0.1, "rtol": 1e-3, "leaves": 1, "samples": 128}
    problem, benchmark = (
        {"name": "family", "options": options},
        {"systems": 8, "tolerances": [1e-3]},
    )
    stages.run(Config.of(problem=problem, coarse=coarse, benchmark=benchmark), "run", LocalRunner())
    np.savez("in.npz", weights=(weights := [[1.5, 1], [1.2, 2]]))
    command = "solve in.npz --model run/model --times 0.05,0.1 --dt 0.01 --rtol 1e-3 --no-field"
    with pytest.raises(SystemExit) as stop:
        main([*command.split(), "--out", "out.npz"])
    assert stop.value.code == 0
    wanted = dm.evolve(dm.Family(**options).system(weights), 0, [0.05, 0.1], dt=0.01).outputs
    with np.load("out.npz") as found:
        assert np.char.startswith(found["method"], "transient").all()
        assert gaps(found["outputs"], wanted).max() < 1e-3
