from dataclasses import replace

import numpy as np

import distmono as dm


def test_a_front_slides_there(gpu):
    at = np.random.default_rng(0).uniform(10, 20, (300, 1))
    x, y = (np.clip(at + step - np.arange(40), 0, 1) for step in (0, 3))
    settings = {"expert": "coefficient", "leaves": 1, "steps": 4, "symmetries": ["shift"]}
    model = dm.fit({"x": x, "y": y}, device="cuda", **settings)
    assert model.mono.symmetries.slides
    found, wanted = model.answer(x[:8]), replace(model, device="cpu").answer(x[:8])
    np.testing.assert_allclose(found.y, wanted.y, atol=1e-2 if gpu.real else 1e-4)
    assert (found.unfamiliar == wanted.unfamiliar).all()
