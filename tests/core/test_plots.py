import numpy as np
import pytest
import scipy.sparse
import torch
from matplotlib import pyplot
from tensorboardX.proto.event_pb2 import Event

import distmono as dm
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import train
from distmono.networks.curves import Recording
from distmono.work.local_runner import LocalRunner

DATA = dm.Darcy(dm.Grid((9, 7))).sample(30, 0)


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def test_a_solution_shows_its_field_and_its_history():
    solution = dm.solve(dm.Darcy(dm.Grid((9, 7))).system(DATA["a"], 1), history=True)
    field, history, _ = solution.plot(2).axes
    assert np.array_equal(field.images[0].get_array(), solution.u[2].T)
    assert np.array_equal(history.lines[0].get_ydata(), solution.history[2], equal_nan=True)
    column = dm.solve(dm.System(np.diag([1, 2, 4]), np.ones((3, 2)))).plot(1).axes[0].lines[0]
    np.testing.assert_allclose(column.get_ydata(), [1, 0.5, 0.25])


def test_a_sample_that_is_not_there_is_named():
    with pytest.raises(dm.InputError, match="no sample 2"):
        dm.solve(dm.System(np.eye(3), scipy.sparse.eye(3, 2))).plot(2)


def test_a_model_shows_its_error():
    model = dm.fit(DATA, expert="coefficient", steps=10)
    error = model.plot(DATA["a"], DATA["u"], sample=3).axes[2].images[0].get_array()
    assert torch.allclose(torch.tensor(error).T, model.predict(DATA["a"][3:4])[0] - DATA["u"][3])


def test_training_leaves_curves_for_tensorboard(tmp_path):
    settings = MixtureSettings(leaves=1, expert="coefficient", steps=288)
    train(DATA, settings, Recording(LocalRunner(), str(tmp_path)), str(tmp_path / "work"))
    content, points = next(tmp_path.glob("experts/0/events.out.tfevents.*")).read_bytes(), []
    while content:  # A record is its length, a checksum, an event and another checksum.
        length = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        points += [event.step for value in event.summary.value if value.tag == "loss/validation"]
    assert points == list(range(5, 51, 5))  # 30 samples get a sixth of the steps
