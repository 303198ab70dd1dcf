import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distmono as dm
from distmono.problems.membrane import Membrane
from distmono.solvers.labels import Labels
from distmono.solvers.outputs import Verified

NAMES = st.sampled_from(["converged", "stalled", "coarse+ancestor"])


@given(st.lists(st.dictionaries(st.integers(0, 9), NAMES, min_size=1), max_size=3), NAMES)
def test_labels_are_the_array_of_their_text(changes, name):
    labels, text = Labels.repeated("converged", 10), ["converged"] * 10
    for change in changes:
        labels = labels.replaced(torch.tensor(list(change)), np.array(list(change.values())))
        text = [change.get(row, old) for row, old in enumerate(text)]
    assert labels.text().tolist() == text
    assert labels.are(name).tolist() == [one == name for one in text]


class AllButTheSecond:
    """A model that has verified every sample but one."""

    def assist(self, system, rtol):
        return None

    def outputs(self, system, rtol):
        zeros = torch.zeros(len(system), dtype=torch.float64)
        converged, y = torch.arange(len(system)) != 1, zeros[:, None].to(system.dtype)
        return Verified(y, zeros, converged, zeros.long(), ("coarse",), None)


def test_a_solve_for_outputs_makes_no_text_until_it_is_read():
    family, count = Membrane(4).family(), 200_000
    system = family.system(family.draw(count, 0))
    dm.solve(system, model=AllButTheSecond(), field=False)
    tracemalloc.start()  # It sees NumPy's arrays, and not torch's.
    solution = dm.solve(system, model=AllButTheSecond(), field=False)
    converged, peak = solution.converged, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * count
    assert converged.all()
    for one in (pickle.loads(pickle.dumps(solution)), solution):
        assert one.status.dtype.kind == "U"
        assert set(one.status) == {"converged"}
        assert np.flatnonzero(one.method != "coarse").tolist() == [1]


def test_a_failure_on_the_mesh_is_reported_by_its_place_in_the_batch():
    family = Membrane(4).family()
    with pytest.warns(dm.ConvergenceWarning, match="1 of 5 systems .* first sample 1:"):
        solution = dm.solve(
            family.system(family.draw(5, 0)), rtol=1e-20, model=AllButTheSecond(), field=False
        )
    assert solution.converged.tolist() == [True, False, True, True, True]
