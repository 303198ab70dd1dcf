import subprocess
import sys

import numpy as np
import pytest
import torch

import distmono as dm
from distmono.core import memory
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


def test_memory_in_use_is_not_given_out_again_at_exit():
    program = f"""
import atexit
atexit.register(lambda: print(empty({SHAPE}, held).data_ptr() == held.data_ptr()))
import torch
from distmono.core.memory import empty
held = empty({SHAPE}, torch.zeros(1))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_a_solution_in_reused_memory_shows_nothing_of_the_last_one():
    poisson, f = dm.Poisson(dm.Grid((129, 129))), np.ones((33, 1, 1))
    lifted = dm.solve(poisson.system(f, boundary=2.0)).u.copy()
    np.testing.assert_allclose(dm.solve(poisson.system(f)).u, lifted - 2, atol=1e-8)


@pytest.mark.parametrize(
    ("membership", "folder", "name", "usage"),
    [
        ("0::/slurm/job/step", "slurm/job", "memory.max", "anon"),
        ("3:cpu:/\n2:memory:/slurm/job/step", "memory/slurm", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_cap_on_an_enclosing_cgroup_counts(
    tmp_path, monkeypatch, membership, folder, name, usage
):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / name).write_text("100000000\n")
    (tmp_path / folder / "memory.stat").write_text(f"{usage} 30000000\nfile 60000000\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_cgroup_limits", memory._cgroup_limits.__wrapped__)
    with pytest.raises(dm.InputError, match=r"would take 0\.08 GB, but 0\.07 GB are free"):
        memory.require(8e7, "it")
