"""Named parameters and the formulas of their weights, against NumPy."""

import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from distmono import InputError
from distmono.problems.formulas import FUNCTIONS
from distmono.problems.parameters import Formulas, Parameters

PLATE = Parameters({"E": (1, 10), "omega": (5, 15)})
TABLE = np.array([[2.0, 5.0], [3.0, 7.0], [0.7, 1.3]])
E, OMEGA = TABLE.T


def weights(*texts, table=TABLE):
    return Formulas(PLATE, texts).weights(PLATE.table(table)).numpy()


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("-omega**2", -(OMEGA**2)),
        ("1 - omega^2 / E", 1 - OMEGA**2 / E),
        ("2**E**-1", 2 ** (1 / E)),
        ("E \N{MINUS SIGN} 2\N{MIDDLE DOT}omega² * E⁻¹", E - 2 * OMEGA**2 / E),
        (" E /\n (2*(1 + .3))", E / 2.6),
        ("1E-3*E + 2.e1", E / 1000 + 20),
        ("2*pi*omega", 2 * np.pi * OMEGA),
        ("E*(1 + 0.02j)", E * (1 + 0.02j)),
        ("(1j*omega)**2", -(OMEGA**2) + 0j),
        ("sqrt(0j - E)", 1j * np.sqrt(E)),
        ("abs(E + 1j*omega)", np.hypot(E, OMEGA)),
        (1, np.ones(3)),
        (-1e-20, np.full(3, -1e-20)),
        (1 - 2j, np.full(3, 1 - 2j)),
    ],
)
def test_a_formula_means_what_it_says(text, wanted):
    assert Formulas(PLATE, [text]).is_complex == np.iscomplexobj(wanted)
    np.testing.assert_allclose(weights(text)[:, 0], wanted, rtol=1e-14)


def with_function(name, term):
    text, value = term
    return f"{name}({text})", getattr(np, name)(value)


def with_operator(left, symbol, right):
    operation = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power}
    return f"({left[0]}) {symbol} ({right[0]})", operation[symbol](left[1], right[1])


def is_tame(term):
    """Whether a value is away from overflow, from cancellation and from the roots' branch cut."""
    value = np.asarray(term[1])
    on_the_cut = np.iscomplexobj(value) & (value.real < 0) & (abs(value.imag) < 1e-6)
    return bool(((abs(value) > 1e-3) & (abs(value) < 100) & ~on_the_cut).all())


TERMS = st.recursive(
    st.sampled_from([("E", E), ("omega", OMEGA), ("pi", np.pi), ("0.4j", 0.4j), ("2", 2.0)]),
    lambda terms: st.one_of(
        st.builds(with_function, st.sampled_from(sorted(FUNCTIONS)), terms),
        st.builds(with_operator, terms, st.sampled_from(["+", "-", "*", "/", "**"]), terms),
    ).filter(is_tame),
    max_leaves=6,
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=150)
@given(TERMS)
def test_any_formula_agrees_with_numpy(term):
    text, wanted = term
    assume(text.endswith(")"))
    np.testing.assert_allclose(weights(text)[:, 0], np.broadcast_to(wanted, 3), rtol=1e-8)


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*"E12.ej+-*/^() ,_", "omega", "sin", "if"]), max_size=8))
def test_any_text_gives_finite_weights_or_an_input_error(pieces):
    try:
        found = weights("".join(pieces))
    except InputError:
        return
    assert found.shape == (3, 1)
    assert np.isfinite(found).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("E * nu", r"'E \* nu', nu is unknown; the parameters are E, omega"),
        ("i*omega", "the imaginary unit is 1j"),
        ("2 E", r"\* in every product"),
        ("E(1 + omega)", "E is not a function"),
        ("1,5*E", "',' has no meaning"),
        ("E.real", "'.' has no meaning"),
        ("__import__(E)", "__import__ is not a function"),
        ("E // 2", "not arithmetic"),
        ("", "something is missing"),
        ("9**9**9", "comes to inf"),
        ("E + 1/0", "comes to inf"),
        ("E" + "+E" * 600, "the limit is 1,000"),
        ("-" * 500 + "E", "the limit is 100"),
        ("(" * 400 + "E" + ")" * 400, "nested over 100 deep"),
        (None, "text or a number"),
        ("1 / (E - 3)", r"not finite at E = 3, omega = 7 \(sample 1\)"),
        ("sqrt(E - 1)", "E = 0.7.*add 0j"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_formula_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        weights(text)


def test_keywords_greek_letters_and_the_names_of_functions_can_be_parameters():
    names = ["lambda", "\N{MICRO SIGN}", "ω₁", "exp", "pi"]
    parameters = Parameters(dict.fromkeys(names, (1, 2)))
    formulas = Formulas(parameters, ["lambda + 2*\N{GREEK SMALL LETTER MU}", "ω₁*pi", "exp(exp)"])
    found = formulas.weights(parameters.table([1, 2, 3, 4, 5]))
    np.testing.assert_allclose(found, [[5, 15, np.exp(4)]])


def test_gradients_reach_each_parameter():
    formulas = Formulas(PLATE, ["E*(1 + 0.1j)", 1, "-(omega - 6)**2 / sqrt(E)"])
    values = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (2.0, [5.0, 6.0])]
    assert torch.autograd.gradcheck(
        lambda modulus, omega: formulas.weights(PLATE.table({"omega": omega, "E": modulus})), values
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_formulas_are_traced_for_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    texts = ["0.1", "-omega**2", "E**0.3 / 1.1", "1.1**E", *(f"{f}(E)" for f in FUNCTIONS)]
    formulas, file = Formulas(PLATE, texts), io.BytesIO()

    class Weights(torch.nn.Module):
        def forward(self, table):
            return formulas.weights(table)

    names = {"input_names": ["table"], "dynamic_axes": {"table": {0: "samples"}}}
    torch.onnx.export(Weights(), (PLATE.table(TABLE[:2]),), file, dynamo=False, **names)
    (found,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"table": TABLE})
    np.testing.assert_allclose(found, weights(*texts), rtol=1e-13)


def test_formulas_travel_as_json_and_to_other_processes():
    formulas = Formulas(PLATE, ["sqrt(E)", 2, "-1j*omega**2"])
    stored = Formulas.from_options(json.loads(json.dumps(formulas.options())))
    for other in (stored, pickle.loads(pickle.dumps(formulas))):
        assert other.parameters == PLATE
        np.testing.assert_array_equal(other.weights(PLATE.table(TABLE)), weights(*formulas.texts))


@pytest.mark.parametrize(
    "values",
    [
        TABLE,
        TABLE.tolist(),
        {"omega": torch.tensor(OMEGA), "note": "text", "E": list(E), 7: None},
        {" e ": E, "Omega [1/s]": OMEGA},
        {"e": OMEGA, "E": E, "omega(Hz)": OMEGA},
        pd.DataFrame({"id": list("abc"), "omega": OMEGA, "E": E}, index=[5, 3, 1]),
        np.rec.fromarrays([OMEGA, list("abc"), E], names="omega,id,E"),
    ],
)
def test_any_way_of_giving_values_makes_the_same_table(values):
    np.testing.assert_array_equal(PLATE.table(values), TABLE)
    assert not PLATE.is_single(values)


def test_values_are_broadcast():
    assert PLATE.table({"E": 2, "omega": [5, 6]}).tolist() == [[2, 5], [2, 6]]
    sweep = PLATE.table({"E": [[1], [2]], "omega": [5, 6, 7]})
    assert PLATE.named(sweep)["E"].tolist() == [1, 1, 1, 2, 2, 2]
    assert PLATE.named(sweep)["omega"].tolist() == [5, 6, 7, 5, 6, 7]
    for one in ({"E": 2, "omega": 5}, [2, 5], pd.Series({"omega": 5, "E": 2})):
        assert PLATE.table(one).tolist() == [[2, 5]]
        assert PLATE.is_single(one)
    assert Parameters({"k": (1, 2)}).table([3, 4]).tolist() == [[3], [4]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"E": 1, "w": 2}, "no values for omega; found E, w"),
        ({"E": 1, "Omega": 2, "OMEGA": 3}, "omega may be 'Omega' or 'OMEGA'"),
        ({"E": [1, np.nan], "omega": 2}, r"E holds NaN or infinity, first at index \(1,\)"),
        ({"E": "steel", "omega": 2}, "E must hold numbers"),
        ({"E": 1j, "omega": 2}, "E must be real"),
        ({"E": [1, 2], "omega": [1, 2, 3]}, r"E \(2,\), omega \(3,\)"),
        ({"E": [[1], [2]], "omega": [1, 2]}, "pairs or every combination"),
        (TABLE.T, r"must be \(samples, 2\)"),
    ],
)
def test_faulty_values_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        PLATE.table(values)


def test_one_key_does_not_serve_two_names():
    with pytest.raises(InputError, match="no values for t"):
        Parameters({"T": (0, 1), "t": (0, 1)}).table({"T": 1})


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({}, "must map each name"),
        ({"E": (2, 1)}, "ends before it starts"),
        ({"E": 3}, "lowest and highest"),
        ({"E": (1, np.inf)}, "must be finite"),
        ({"E [GPa]": (1, 2)}, "cannot name a parameter"),
        ({"k1": (1, 2), "k₁": (1, 2)}, "spellings of one name"),
    ],
)
def test_faulty_ranges_are_refused(ranges, message):
    with pytest.raises(InputError, match=message):
        Parameters(ranges)


def test_draws_are_even_in_the_logarithm_only_on_one_side_of_zero():
    parameters = Parameters({"a": (1, 1e4), "b": (-1e4, -1), "c": (0, 4), "d": (3, 3)})
    drawn = parameters.draw(4000, seed=1)
    a, b, c, d = drawn.T
    for even in (np.log10(a), np.log10(-b), c):
        np.testing.assert_allclose(np.quantile(even, np.linspace(0, 1, 5)), range(5), atol=0.15)
    assert (d == 3).all()
    assert (drawn == parameters.draw(4000, seed=1)).all()
    assert (a != parameters.draw(4000, seed=2)[:, 0]).all()
