"""Tasks, training, jobs and faults on a cluster from `ray start`, with logical GPUs."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch
import yaml

import distmono as dm
from distmono import files, runtime
from distmono.core.errors import InputError
from distmono.core.runner import StagedFit
from distmono.runtime.client import Client
from distmono.runtime.stage import Stage

# SeaweedFS stores nothing large for its first 15 seconds, so it starts before it is needed.
pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("s3_server")]
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

ROOT = Path(__file__).parents[2]
DARCY = dm.Darcy(dm.Grid((17, 17)))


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
    return StagedFit(f"{folder}/{name}", partial(record, folder, name, wait_for), cost)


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


def test_a_prepared_solver_reaches_a_task(cluster):
    solver = dm.Solver(DARCY.system(a=DARCY.draw(1, 0)["a"].numpy(), f=1.0))
    here = solver.solve(2.0).u
    with runtime.connect(cluster.address) as runner:
        (there,) = runner.map("solving", solver.solve, [2.0])
    # This process may have compiled the kernels that the task loads, which moves the last bits.
    np.testing.assert_allclose(there.u, here, rtol=1e-12)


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
        runner.train("fits", [StagedFit(f"{tmp_path}/never", refuse)])
    assert starts(tmp_path) == {"bad": 1}


def test_a_stage_that_finds_no_room_says_so_and_keeps_none(cluster, tmp_path):
    runs = [fit(tmp_path, name).run for name in "abc"]
    with runtime.connect(cluster.address):
        stage = ray.remote(Stage).options(num_cpus=0).remote()
        ray.get(stage.load.remote([ray.put(run) for run in runs], [1] * len(runs)))
        assert ray.get(stage.run.remote(gpus=1, patience=0.5)).kind == "no room"
        assert {group["state"] for group in ray.util.placement_group_table().values()} == {
            "REMOVED"
        }
    assert not starts(tmp_path)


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


def submit(cluster, folder, entrypoint):
    command = [
        "ray",
        "job",
        "submit",
        "--address",
        cluster.dashboard,
        "--working-dir",
        folder,
        "--",
    ]
    done = subprocess.run([*command, *entrypoint], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "succeeded" in done.stdout
    return done.stdout


def test_a_job_finishes_what_a_killed_driver_began(cluster, bucket, tmp_path, wait_until):
    data = {name: field.numpy() for name, field in DARCY.sample(400, 0).items()}
    # Four groups with unrelated outputs, which one expert of output rank 1 cannot give.
    groups = np.random.default_rng(0).normal(size=(2, 4, 17, 17))[:, np.arange(400) % 4]
    data |= {"x": data["a"] + 100 * groups[0], "y": data["u"] + groups[1]}
    files.write_arrays(f"{bucket}/data.parquet", data)
    train = f"distmono train {bucket}/data.parquet --out {bucket}/model --x x --y y --leaves 4"
    train += " --expert coefficient --set options.output_rank=1 --set min_samples=20"
    train += " --set steps=5000 --set memory_mb=1 --workers 1"

    def finished():
        work = f"{bucket}/model.distmono-work"
        folders = (
            [f"{work}/{name}/evidence" for name in files.listdir(work)]
            if files.exists(work)
            else []
        )
        return sum(len(files.listdir(folder)) for folder in folders if files.exists(folder))

    with subprocess.Popen([*train.split(), "--address", cluster.address]) as driver:
        try:
            wait_until(lambda: finished() >= 2 or driver.poll() is not None, pause=0.1)
        finally:
            driver.kill()
    predict = f"distmono predict {bucket}/model {bucket}/data.parquet --out {bucket}/y.h5"
    solve = f"distmono solve {bucket}/data.parquet --problem darcy --out {bucket}/u.parquet"
    script = tmp_path / "job.sh"
    script.write_text(f"set -e\n{train}\n{predict} --address auto\n{solve} --address auto\n")
    log = submit(cluster, tmp_path, ["sh", script.name])

    assert re.search(r"Fitting experts: (\d+)/5", log)[1] in "234"
    assert "Checking the data" in log  # by tasks, since every node can read it
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        settings = {"leaves": 4, "expert": "coefficient", "steps": 5000, "min_samples": 20}
        whole = dm.fit(data, x="x", y="y", options={"output_rank": 1}, memory_mb=1, **settings)
    finally:
        torch.set_num_threads(threads)
    resumed = dm.load(f"{bucket}/model").mixture()
    for leaf in range(4):
        assert resumed.experts.read(leaf) == whole.mixture().experts.read(leaf)
    y, u = files.read_arrays(f"{bucket}/y.h5")["y"], files.read_arrays(f"{bucket}/u.parquet")["u"]
    np.testing.assert_allclose(y, whole.predict(data["x"]), atol=1e-4)
    np.testing.assert_allclose(u, data["u"], atol=1e-8)


def test_a_wrong_token_is_bad_input(cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    with pytest.raises(InputError, match="RAY_AUTH_TOKEN"), runtime.connect(cluster.address):
        pass


SMALL_JOB = """
problem: {name: darcy, grid: [17, 17]}
data: {samples: 64}
mixture: {leaves: 1, expert: coefficient, steps: 100}
hybrid:
  corrector: {samples: 16, validation: 4, steps: 10, rollouts: 1}
  router: {samples: 8, validation: 4, horizon: 4, epochs: 1, passes: 1}
benchmark: {systems: 4, steps: 8, tolerances: [1e-6]}
"""


def test_the_entry_points_of_the_kuberay_files(cluster, bucket, tmp_path, free_port, wait_until):
    """The RayJob with a smaller configuration; then the RayService, on loopback, on its model."""

    def spec(name):
        text = (ROOT / "cluster" / name).read_text().replace("s3://my-bucket", bucket)
        return yaml.safe_load(text)["spec"]

    files.write_bytes(f"{tmp_path}/jobs/darcy.yaml", SMALL_JOB.encode())
    submit(cluster, tmp_path, shlex.split(spec("ray-job.yaml")["entrypoint"]))
    assert files.exists(f"{bucket}/darcy/report.html")

    config, port = yaml.safe_load(spec("ray-service.yaml")["serveConfigV2"]), free_port()
    config |= {"http_options": {"host": "127.0.0.1", "port": port}, "proxy_location": "HeadOnly"}
    config["applications"][0]["args"]["replicas"] = 1
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    deploy = ["serve", "deploy", "--address", cluster.dashboard, tmp_path / "serve.yaml"]
    subprocess.run(deploy, check=True, capture_output=True)
    client = Client(f"http://127.0.0.1:{port}")

    def answers():
        try:
            return client.info()
        except (OSError, InputError):
            return None

    wait_until(answers, pause=0.5)
    model = dm.load(f"{bucket}/darcy/model")
    a = model.problem.draw(3, 0)["a"].numpy()
    np.testing.assert_allclose(client.predict(a)["y"], model.predict(a), atol=1e-6)
    assert set(client.solve(a=a, f=1.0)["status"]) == {"converged"}
    with pytest.raises(InputError, match="token"):
        Client(f"http://127.0.0.1:{port}", "wrong").info()
    with runtime.connect(cluster.address):
        # The two pools and the solver each hold a quarter of a GPU.
        assert ray.available_resources()["GPU"] == 1.25
