"""The service's predict path for several inputs, from body to body, in one process."""

import asyncio
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import distmono as dm
from distmono.files import bodies
from distmono.serving import ingress, pools
from distmono.serving.batching import with_finite_bounds
from distmono.serving.client import Client
from distmono.serving.settings import ServiceSettings


def served(folder, monkeypatch, *requests, kind=bodies.JSON):
    """The answers of a service with no Ray to concurrent requests, which it must join."""
    settings = ServiceSettings(model=str(folder))
    for module in (ingress, pools):
        monkeypatch.setattr(module, "keep_on_loopback", lambda: None)
    monkeypatch.setattr(ingress, "has_replica", lambda handle: True)
    monkeypatch.setattr(pools.worker, "device", lambda: torch.device("cpu"))

    async def serve():
        service = object.__new__(ingress.Ingress)
        await service.__init__(
            settings, None, [SimpleNamespace(remote=pools.ExpertPool(settings))], None, None, None
        )
        fields = [bodies.decode(bodies.encode(one, kind), kind) for one in requests]
        answers = await asyncio.gather(*map(service.predict, fields))
        assert service._tally.batches == 1
        sent = [with_finite_bounds(one) if kind == bodies.JSON else one for one, _ in answers]
        return [bodies.decode(bodies.encode(arrays, kind), kind) for arrays in sent]

    return asyncio.run(serve())


@pytest.mark.parametrize("kind", bodies.TYPES)
def test_concurrent_requests_get_their_own_answers_and_bounds(kind, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    x = {"f": rng.normal(size=(300, 8)) * (1 + 1j), "s": 1e9 + rng.random(300)}
    model = dm.fit(x | {"u": x["f"] * 2j}, x=["f", "s"], y="u", expert="coefficient", steps=2)
    model.save(tmp_path / "model")
    serve = partial(served, tmp_path / "model", monkeypatch, kind=kind)
    requests = [
        {key: values[rows] for key, values in x.items()} for rows in (slice(3), slice(3, 8))
    ]
    requests.append({"f": 1e6 * x["f"][:1], "s": x["s"][:1]})
    assert np.isinf(model.answer(requests[-1]).error).all()
    for request, answer in zip(requests, serve(*requests), strict=True):
        assert list(answer) == ["y", "leaf", "unfamiliar", "error"]
        for name, values in model.answer(request).arrays().items():
            if name == "error" and kind == bodies.JSON:
                values = np.nan_to_num(np.asarray(values, float))
            np.testing.assert_allclose(answer[name], values, rtol=1e-2, atol=1e-5)
    for bad, message in [
        ({"f": x["f"]}, "s is missing"),
        (x | {"s": x["s"][:2]}, r"s has 2 samples|s \(2,\)"),
    ]:
        with pytest.raises(dm.InputError, match=message):
            serve(bad)


def test_a_nonlinear_problems_model_is_served_without_its_code(tmp_path, monkeypatch):
    cubes = dm.Nonlinear(
        lambda u, p: u**3 - [p["a"], p["b"]],
        lambda u, p: np.diag(3 * u**2),
        np.ones(2),
        {"a": (2, 9), "b": (2, 9)},
        outputs=[1, 1],
    )
    dm.fit_coarse(cubes, samples=64).save(tmp_path / "model")
    requests = {"b": np.array([3.0, 8]), "a": np.array(8.0)}, {"parameters": np.array([[4.0, 5]])}
    first, second = served(tmp_path / "model", monkeypatch, *requests)
    assert first["y"] == pytest.approx(np.cbrt([[8, 3], [8, 8]]), rel=1e-2)
    assert second["y"] == pytest.approx(np.cbrt([[4, 5]]), rel=1e-2)
    with pytest.raises(dm.InputError, match="b is missing"):
        served(tmp_path / "model", monkeypatch, {"a": np.ones(1)})

    monkeypatch.setattr(Client, "info", lambda self: dm.load(tmp_path / "model").info())
    monkeypatch.setattr(Client, "_post", lambda self, path, arrays, kind: arrays)
    sent = Client().predict(pd.DataFrame({"b": [3.0, 8], "a": 8.0}))
    (of_a_table,) = served(tmp_path / "model", monkeypatch, sent)
    assert of_a_table["y"] == pytest.approx(first["y"])


def test_the_client_sends_a_mapping_by_name(monkeypatch):
    monkeypatch.setattr(Client, "_post", lambda self, path, arrays, kind: arrays)
    assert Client().predict({"f": [1], "s": [2]}) == {"f": [1], "s": [2]}
    assert Client().predict({"a": [1]}) == {"a": [1]}
    assert Client().predict([1]) == {"x": [1]}


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[1, 2], [3]], "not a rectangular array"),
        ([["a"]], "must hold numbers"),
        ([None, 1], "must hold numbers"),
        (np.ones((0, 3)), "is empty"),
        (np.ma.masked_equal([1, 2], 1), "masked"),
    ],
)
def test_the_client_refuses_a_bad_array_before_it_sends(x, message, monkeypatch):
    monkeypatch.delattr(Client, "_request")
    for ask in (
        Client().predict,
        lambda a: Client().solve(a=a),
        lambda a: Client().solve(a={"x": a}),
    ):
        with pytest.raises(dm.InputError, match=message):
            ask(x)
    for uneven in (1.0, {"f": [1, 2], "s": [1]}, {}):
        with pytest.raises(dm.InputError, match="counts the same samples"):
            Client().predict(uneven)


def test_the_client_sends_tensors_and_unusual_types(monkeypatch):
    monkeypatch.setattr(Client, "_request", lambda self, method, path, body, headers: body)
    x = np.arange(6.0).reshape(2, 3)
    for given in (torch.tensor(x, requires_grad=True), x.astype(">f4"), x.astype(np.longdouble)):
        assert Client().predict(given)["x"].tolist() == x.tolist()
