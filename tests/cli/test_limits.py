"""Sizes that could eat the machine are refused at once, in a process with little memory."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

PROGRAM = """
import contextlib, io, json, resource, sys
import psutil
import distmono.model.fitting, distmono.pipelines.file_solves, distmono.runtime
from distmono.cli import main

cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
outcomes = {}
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main(line.split())
        except SystemExit as stop:
            outcomes[line] = stop.code, said.getvalue()
print(json.dumps(outcomes))
"""
GENERATE, TRAIN = "generate poisson --out o.npz", "train pairs.npz --out model --expert"
TIMES = ",".join(map(str, range(1, 2001)))
REFUSALS = {
    f"{GENERATE} --samples 1 --grid 100000x100000": "the limit is 2,147,483,647",
    f"{GENERATE} --samples 1 --grid 20000x20000": "GB are free",
    f"{GENERATE} --samples 1000000000000 --grid 9": "the limit is 1,000,000,000",
    f"{TRAIN} coefficient --set options.depth=100000000": "the limit is 1,000",
    f"{TRAIN} fno --set options.width=50000": "GB are free",
    "solve rows.mtx --rhs pairs.npz --out o.npz": "the limit is 500,000,000",
    "solve entries.mtx --rhs pairs.npz --out o.npz": "GB are free",
    "solve rows.npz --rhs pairs.npz --out o.npz": "the limit is 500,000,000",
    "solve wide.mat --rhs wide.mat --out o.npz": "GB are free",
    "solve hollow.h5 --problem poisson --out o.npz": "GB are free",
    "solve hollow.h5 --problem poisson --stride 3 --out o.npz": "GB are free",
    "solve many.h5 --problem poisson --out o.npz": "written whole, and that would take 677 GB",
    "solve eye.npz --rhs b.npy --dt 1 --out o.npz --times " + TIMES: "200,000,000 values of u",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's address space")
def test_each_runaway_size_is_refused_with_its_cause(tmp_path):
    banner = "%%MatrixMarket matrix coordinate real general\n"
    (tmp_path / "rows.mtx").write_text(f"{banner}1000000000 1000000000 1\n1 1 1\n")
    (tmp_path / "entries.mtx").write_text(f"{banner}9 9 2000000000\n1 1 1\n")
    one = ([1.0], ([0], [0]))
    scipy.sparse.save_npz(tmp_path / "rows.npz", scipy.sparse.coo_array(one, (10**9, 10**9)))
    wide = {"A": scipy.sparse.eye(10**5), "b": scipy.sparse.csc_array(one, (10**5, 10**4))}
    scipy.io.savemat(tmp_path / "wide.mat", wide)
    with h5py.File(tmp_path / "hollow.h5", "w") as file:
        file.create_dataset("f", (2, 40_000, 40_000), "f8", chunks=(1, 100, 100))
    with h5py.File(tmp_path / "many.h5", "w") as file:
        file.create_dataset("f", (10**7, 65, 65), "f8", chunks=(1, 65, 65))
    scipy.sparse.save_npz(tmp_path / "eye.npz", scipy.sparse.eye_array(10**5))
    np.save(tmp_path / "b.npy", np.ones(10**5))
    x = np.random.default_rng(0).random((40, 16))
    np.savez(tmp_path / "pairs.npz", x=x, y=x)

    command = [sys.executable, "-c", PROGRAM, *REFUSALS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (status, said) in json.loads(done.stdout).items():
        assert (status, REFUSALS[line] in said) == (2, True), (line, said)
