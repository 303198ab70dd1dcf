import numpy as np
import torch

import distmono as dm
from distmono.core.memory import empty

SHAPE, LIKE = (5, 2**17 + 1), torch.zeros(1, dtype=torch.float64)


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    first = empty(SHAPE, LIKE).fill_(7)
    place, view = first.data_ptr(), first[2:].numpy()[0, ::2]
    del first
    second = empty(SHAPE, LIKE).fill_(0)
    assert (view == 7).all()
    del view
    assert empty(SHAPE, LIKE).data_ptr() == place != second.data_ptr()


def test_a_solution_in_reused_memory_shows_nothing_of_the_last_one():
    poisson, f = dm.Poisson(dm.Grid((129, 129))), np.ones((33, 1, 1))
    lifted = dm.solve(poisson.system(f, boundary=2.0)).u.copy()
    np.testing.assert_allclose(dm.solve(poisson.system(f)).u, lifted - 2, atol=1e-8)
