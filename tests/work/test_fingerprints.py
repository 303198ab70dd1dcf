import subprocess
import sys

import numpy as np
import torch

from distmono.work import fingerprints
from distmono.work.fingerprints import fingerprint, work_name
from distmono.work.folders import clear_work


def test_any_difference_changes_a_fingerprint():
    large = np.zeros(10_000)
    edited = np.where(np.arange(10_000) == 5000, 1e-300, large)
    values = [large, edited, large.reshape(100, 100), large.view(np.int64), large.tobytes()]
    values += [["ab", "c"], ["a", "bc"], [["a"], "bc"], {"a": "bc"}, 1, "1", 1.5, None, []]
    assert len({fingerprint(value) for value in values}) == len(values)


def test_a_fingerprint_depends_on_content_alone():
    x = np.arange(6.0).reshape(2, 3)
    assert fingerprint(x) == fingerprint(np.asfortranarray(x)) == fingerprint(torch.tensor(x))
    program = (
        "import numpy as np; from distmono.work.fingerprints import fingerprint;"
        "print(fingerprint({'b': np.array(['steel'], object), 'a': 1}))"
    )
    elsewhere = subprocess.check_output([sys.executable, "-c", program], text=True).strip()
    assert elsewhere == fingerprint({"a": 1, "b": np.array(["steel"], object)})


def test_work_by_other_code_has_another_name(monkeypatch):
    name = work_name("router", 1)
    monkeypatch.setattr(fingerprints, "own_code", lambda: "another version")
    assert work_name("router", 1) != name


def test_only_work_is_cleared(tmp_path):
    (tmp_path / work_name("mixture", 1) / "shards").mkdir(parents=True)
    mine = {"mixture-notes", ".env", "mesh.json"}
    for name in [*mine, f"{work_name('router', 1)}.json", "seconds.json"]:
        (tmp_path / name).touch()
    clear_work(str(tmp_path), ["seconds.json"])
    assert {path.name for path in tmp_path.iterdir()} == mine
