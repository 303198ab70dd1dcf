import numpy as np
import pytest
import torch

import distmono as dm
from distmono.mixture.training.settings import MixtureSettings
from distmono.mixture.training.stages import prepare
from distmono.work.local_runner import LocalRunner

SMALL = {"expert": "coefficient", "options": {"width": 20, "rank": 8}, "steps": 5}


@pytest.mark.parametrize(
    ("points", "symmetries", "sign", "leaves"),
    [(32, ["shift", "mirror"], 1, 6), (17, ["shift"], 1, 6), (18, ["shift", "mirror"], 0, 1)],
)
def test_the_kernel_answers_as_the_general_path_does(points, symmetries, sign, leaves, tmp_path):
    data = dm.Burgers(dm.Grid(points, "periodic"), viscosity=0.05).sample(300, 0)
    x, y = 300 * data["x"].float(), data["y"] / 7 if sign else data["y"] ** 2
    settings = MixtureSettings(**SMALL, leaves=leaves, min_samples=16, symmetries=symmetries)
    full = prepare({"x": x, "y": y}, settings, str(tmp_path))
    full.train(LocalRunner())
    mono = full.mixture(full.tree, full.tree.leaves)
    assert (mono.symmetries.names(), len(mono.leaves)) == (symmetries, leaves)

    x = x + torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    (found, leaf), wanted = mono._spectral.answer(x[:, None]), mono.answer(x)
    assert torch.equal(leaf, wanted.leaf)
    torch.testing.assert_close(found[:, 0], wanted.y, atol=1e-5 * y.std(), rtol=1e-4)
    assert torch.equal(dm.Model(mono).predict(x), found[:, 0])
    assert mono._spectral.takes_as_it_is(x.numpy(), "auto")
    assert np.array_equal(dm.Model(mono).predict(x.numpy()), found[:, 0])

    x[5] = 1  # It has no lowest mode, and must be aligned by its peak.
    assert mono._spectral.answer(x[:, None]) is None
    assert torch.equal(dm.Model(mono).predict(x), mono.answer(x).y)
    assert np.array_equal(dm.Model(mono).predict(x.numpy()), mono.answer(x).y)
    x = x[6:]
    for bad in (np.nan, np.inf):
        x[-1, 3] = bad
        for batch in (x, x.numpy()):
            with pytest.raises(dm.InputError, match="NaN or infinity"):
                dm.Model(mono).predict(batch)
