import numpy as np
import pytest
import torch

import distmono as dm
from distmono import files, job
from distmono.job import data
from distmono.mixture.training.roles import TRAINING
from distmono.mixture.training.stages import prepare
from distmono.work.local_runner import LocalRunner

MIXTURE = {"leaves": 1, "expert": "coefficient", "options": {"width": 24}, "steps": 450}
JOB = {"problem": {"name": "burgers", "grid": 32}, "mixture": MIXTURE}


def test_a_job_adds_hard_samples_and_never_holds_them_out(tmp_path):
    config, out = job.Config(**JOB, data={"samples": 600, "hard": 100}), str(tmp_path)
    problem = config.problem.build()
    gathered = data.gather(config, problem, problem, out, out, LocalRunner())
    stored = files.read_arrays(gathered.training)
    assert stored["picked"].tolist() == [False] * 600 + [True] * 100
    hard = {key: stored[key][600:] for key in "xy"}
    np.testing.assert_allclose(problem.reference(torch.tensor(hard["x"])), hard["y"], atol=1e-5)

    other = dm.fit(problem.sample(600, 5), **MIXTURE, symmetries=["shift", "mirror"])
    errors = dm.Grid(32).norm(torch.tensor(other.predict(stored["x"]) - stored["y"]))
    errors /= dm.Grid(32).norm(torch.tensor(stored["y"]))
    assert errors[600:].mean() > 1.5 * errors[:600].mean()

    settings = config.mixture.model_copy(update=gathered.keys)
    shard = prepare(gathered.training, settings, out).fits[0].shard.load()
    held = shard["number"][shard["role"] != TRAINING]
    assert len(held) > 50
    assert held.max() < 600


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"samples": 50, "hard": 5}}, "500 samples"),
        ({"data": {"hard": 5}, "problem": {"name": "darcy", "grid": [9, 9]}}, "propose and label"),
    ],
)
def test_a_job_that_cannot_pick_is_refused(changes, message):
    with pytest.raises(dm.InputError, match=message):
        job.Config.of(**JOB | changes)


@pytest.mark.parametrize(
    ("flags", "message"), [(np.ones(3), "one flag"), (np.arange(4), "true or 1")]
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(dm.InputError, match=message):
        dm.fit({"x": np.eye(4, 8), "y": np.eye(4, 8), "p": flags}, picked="p")
