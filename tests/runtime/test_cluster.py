"""Tasks, training, jobs and faults on a cluster from `ray start`, with logical GPUs."""

import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import ray
import torch

from distmono import files, runtime
from distmono.errors import InputError
from distmono.work import Fit

pytestmark = pytest.mark.ray
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def whereabouts():
    context = ray.get_runtime_context()
    return {"node": context.get_node_id(), "pid": os.getpid(), "gpus": str(ray.get_gpu_ids())}


def record(folder, name, wait_for, device):
    """A fit that notes each start, and cannot finish until the file `wait_for` exists."""
    files.write_json(f"{folder}/started/{name}-{os.getpid()}", whereabouts())
    while wait_for and not os.path.exists(wait_for):
        time.sleep(0.05)
    files.write_json(f"{folder}/{name}", whereabouts())


def fit(folder, name, cost=1.0, wait_for=None):
    return Fit(f"{folder}/{name}", partial(record, folder, name, wait_for), cost)


def starts(folder):
    names = files.listdir(f"{folder}/started") if files.exists(f"{folder}/started") else []
    return Counter(name.split("-")[0] for name in names)


def test_what_the_cluster_can_never_give_is_an_error(cluster, tmp_path):
    with runtime.connect(cluster.address, storage=str(tmp_path), workers=2):
        for demand in ({"workers": 3}, {"workers": 5, "gpus": 0}, {"workers": 3, "gpus": 0.6}):
            with pytest.raises(InputError, match="at most 4 CPUs and 2 GPUs"):
                runtime.connect(**demand).__enter__()
        if sys.platform == "linux":
            # Each node runs in a folder of its own, so this path is not the same place on both.
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(tmp_path)
                with pytest.raises(InputError, match="cannot see"):
                    runtime.connect(storage="/proc/self/cwd/run").__enter__()


def test_map_keeps_order_bounds_its_work_and_returns_errors(cluster, tmp_path):
    def work(number):
        (tmp_path / str(number)).touch()
        time.sleep(0.5 * (number == 0))
        if number == 50:
            raise InputError("fifty is refused")
        return number, torch.get_num_threads()

    with runtime.connect(cluster.address, workers=2) as runner:
        results = runner.map("work", work, range(100))
        assert next(results) == (0, 1)
        assert len(os.listdir(tmp_path)) <= 8
        assert [next(results) for _ in range(49)] == [(number, 1) for number in range(1, 50)]
        with pytest.raises(InputError, match=r"^fifty is refused$"):
            next(results)


def test_each_fit_gets_its_own_actor_and_its_share_of_a_gpu(cluster, tmp_path):
    with runtime.connect(cluster.address, gpus=0.5) as runner:
        runner.train("fits", [fit(tmp_path, name) for name in "abcd"])
    places = [files.read_json(f"{tmp_path}/{name}") for name in "abcd"]
    assert len({place["pid"] for place in places}) == 4
    assert list(Counter(place["node"] for place in places).values()) == [2, 2]
    assert all(place["gpus"] != "[]" for place in places)


def test_a_fits_own_error_is_raised_and_not_retried(cluster, tmp_path):
    def refuse(device):
        record(tmp_path, "bad", None, device)
        raise InputError("this shard is refused")

    with (
        runtime.connect(cluster.address) as runner,
        pytest.raises(InputError, match=r"^this shard is refused$"),
    ):
        runner.train("fits", [Fit(f"{tmp_path}/never", refuse)])
    assert starts(tmp_path) == {"bad": 1}


def test_training_outlives_a_worker_and_a_node_and_redoes_nothing(cluster, tmp_path, wait_until):
    go, shown = tmp_path / "go", []
    fits = [fit(tmp_path, name) for name in "abc"] + [fit(tmp_path, "last", 0.1, go)]
    fits.append(fit(tmp_path, "dearest", 9, go))

    def faults():
        try:
            wait_until(lambda: starts(tmp_path)["last"] == 1 and (3, 5) in shown)
            pid = files.read_json(f"{tmp_path}/c")["pid"]
            psutil.Process(pid).kill()
            wait_until(lambda: starts(tmp_path)["last"] == starts(tmp_path)["dearest"] == 2)
            cluster.kill_node()
            wait_until(lambda: starts(tmp_path)["dearest"] == 3)
        finally:
            go.touch()

    with (
        runtime.connect(cluster.address, progress=lambda *told: shown.append(told[1:])) as runner,
        ThreadPoolExecutor() as pool,
    ):
        injected = pool.submit(faults)
        runner.train("fits", fits)
        injected.result()
    # While one whole-GPU worker held the dearest fit, the other took all the rest.
    assert len({files.read_json(f"{tmp_path}/{name}")["pid"] for name in "abc"}) == 1
    assert starts(tmp_path) == {"a": 1, "b": 1, "c": 1, "dearest": 3, "last": 3}
    assert (shown[0], shown[-1]) == ((0, 5), (5, 5))


def test_no_row_is_lost_or_doubled_with_a_node(cluster, tmp_path, wait_until):
    def row(number):
        files.write_json(f"{tmp_path}/started/{number}-{os.getpid()}", None)
        while number >= 6 and not (tmp_path / "go").exists():
            time.sleep(0.05)
        # Large enough to stay in its node's object store, and be lost with it.
        return np.full(50_000, number)

    with runtime.connect(cluster.address) as runner:
        results = runner.map("rows", row, range(20))
        rows = [next(results) for _ in range(4)]
        wait_until(lambda: len(starts(tmp_path)) == 10)
        cluster.kill_node()
        (tmp_path / "go").touch()
        numbers = [row[-1] for row in [*rows, *results]]
    assert numbers == list(range(20))
    assert max(starts(tmp_path).values()) > 1


@pytest.mark.parametrize("suffix", ["npz", "h5", "mat", "parquet"])
def test_arrays_on_s3(bucket, suffix):
    x = np.arange(24.0).reshape(6, 4)
    files.write_arrays(f"{bucket}/arrays/x.{suffix}", {"x": x})
    with files.open_arrays(f"{bucket}/arrays/x.{suffix}") as data:
        np.testing.assert_array_equal(data.read("x", slice(2, 4)), x[2:4])
    with pytest.raises(InputError, match="does not exist"):
        files.read_arrays(f"{bucket}/arrays/gone.{suffix}")


def test_a_folder_is_replaced_on_s3(bucket):
    folder = files.join(bucket, "a folder")
    for leaf in "12":
        with files.publish(folder) as staging:
            files.write_json(f"{staging}/model.json", leaf)
            files.write_bytes(f"{staging}/leaves/{leaf}", b"")
    assert files.read_json(files.join(folder, "model.json")) == "2"
    assert files.listdir(files.join(folder, "leaves")) == ["2"]
    files.remove(folder)
    assert not files.exists(files.join(folder, "model.json"))
