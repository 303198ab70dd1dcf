"""Tasks, training, jobs and faults on a cluster from `ray start`, with logical GPUs."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest
import ray
import torch
from pyarrow import fs

import distmono as dm
from distmono import files, runtime
from distmono.core import devices
from distmono.core.errors import InputError
from distmono.hybrid.settings import HybridSettings
from distmono.hybrid.training import train_hybrid
from distmono.job.config import DataSection
from distmono.job.simulation import simulate
from distmono.problems.importing import imported
from distmono.runtime import crew, tasks
from distmono.runtime import runner as ray_runner
from distmono.solvers import spreading
from distmono.work import team, timeline
from distmono.work.local_runner import LocalRunner
from distmono.work.runner import StagedFit, team_sizes

# SeaweedFS stores nothing large for its first 15 seconds, so it starts before it is needed.
pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("s3_server")]
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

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


def holds_workers():
    return any(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values())


def test_each_fit_gets_its_own_actor_and_later_stages_reuse_them(cluster, tmp_path, wait_until):
    def refuse(device):
        record(tmp_path, "bad", None, device)
        raise InputError("this shard is refused")

    def stage(names):
        runner.train("fits", [fit(tmp_path, name) for name in names])
        return [files.read_json(f"{tmp_path}/{name}") for name in names]

    with runtime.connect(cluster.address, gpus=0.5) as runner:
        runner.expect(9)
        wait_until(holds_workers)
        places = stage("abcd")
        assert len({place["pid"] for place in places}) == 4
        assert list(Counter(place["node"] for place in places).values()) == [2, 2]
        assert all(place["gpus"] != "[]" for place in places)
        assert stage("efg") == places[:3]
        assert stage("hijk") == places

        # Tasks with a GPU run there too, so that no process is ever handed a second one.
        found = runner.map("", lambda _: whereabouts(), range(12), gpu=True)
        assert all(place in places for place in found)

        # A child begins when its parent ends, while a fit of the parent's level still runs.
        parent = replace(fit(tmp_path, "parent"), then=lambda: [fit(tmp_path, "child")])
        with timeline.recording() as recorded:
            runner.train("fits", [parent, fit(tmp_path, "aunt", wait_for=f"{tmp_path}/child")])
        spans = {os.path.basename(span.makes[0]): span for span in recorded.stages[0].spans}
        assert spans["parent"].end <= spans["child"].start < spans["aunt"].end
        assert spans["child"].after == [parent.output]
        assert spans["aunt"].worker != spans["child"].worker

        # A fit's own error is raised, and not retried.
        bad = StagedFit(f"{tmp_path}/never", refuse)
        with pytest.raises(InputError, match=r"^this shard is refused$"):
            runner.train("fits", [bad, fit(tmp_path, "l"), fit(tmp_path, "m", wait_for="never")])
        assert starts(tmp_path)["bad"] == 1
        assert not holds_workers()


def test_tasks_that_suit_a_gpu_take_one_unless_the_cpu_is_asked_for(cluster, tmp_path):
    def dies_once(number):
        if number == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        if number == 7:
            raise InputError("seven is refused")
        return number

    def held(runner, gpu):
        return {one["gpus"] for one in runner.map("", lambda _: whereabouts(), range(2), gpu=gpu)}

    with runtime.connect(cluster.address) as runner:
        assert "[]" not in held(runner, True)
        assert held(runner, False) == {"[]"}
        with devices.using("cpu"):
            assert held(runner, True) == {"[]"}
        results = runner.map("", dies_once, range(20), gpu=True)
        assert [next(results) for _ in range(7)] == list(range(7))
        with pytest.raises(InputError, match=r"^seven is refused$"):
            next(results)
    assert (tmp_path / "died").exists()


def test_a_team_that_loses_a_member_starts_again(cluster, tmp_path, wait_until):
    def together(device):
        members, total = team.current(), torch.ones(1)
        files.write_json(f"{tmp_path}/started/{members.rank}-{os.getpid()}", None)
        members.add(total)
        if members.rank and starts(tmp_path)["1"] == 1:
            os._exit(1)
        members.add(total)
        if members.leads:
            listening = [c.laddr.ip for c in psutil.Process().net_connections() if not c.raddr]
            files.write_json(f"{tmp_path}/sum", [total.item(), *set(listening)])

    with runtime.connect(cluster.address) as runner:
        runner.train("fits", [StagedFit(f"{tmp_path}/sum", together, batch=(8, 2**20))])
        assert holds_workers()
        wait_until(lambda: not holds_workers(), 30)  # as no other stage comes
    total, *addresses = files.read_json(f"{tmp_path}/sum")
    assert (total, starts(tmp_path)) == (4, {"0": 2, "1": 2})
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_workers_that_find_no_room_say_so_and_keep_none(cluster, tmp_path):
    with runtime.connect(cluster.address):
        dispatcher = ray.remote(crew.Dispatcher).options(num_cpus=0).remote()
        ray.get(dispatcher.hire.remote(3, gpus=1, patience=0.5, linger=None))
        ray.get(dispatcher.add.remote([crew.Piece(0, [ray.put(fit(tmp_path, "a").run)])]))
        assert ray.get(dispatcher.result.remote(0)).kind == "no room"
        assert not holds_workers()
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
        with files.publish(folder, replaces=["model.json", "leaves/1"]) as staging:
            files.write_json(f"{staging}/model.json", leaf)
            files.write_bytes(f"{staging}/leaves/{leaf}", b"")
    assert files.read_json(files.join(folder, "model.json")) == "2"
    assert files.listdir(files.join(folder, "leaves")) == ["2"]
    files.remove(folder)
    assert not files.exists(files.join(folder, "model.json"))


def test_a_hybrid_is_trained_under_a_uri_with_a_query(bucket):
    sizes = {"samples": 8, "validation": 4}
    settings = HybridSettings.of(
        corrector=sizes | {"steps": 4, "rollouts": 1},
        router=sizes | {"horizon": 4, "epochs": 1, "passes": 1},
    )
    train_hybrid(DARCY, settings, LocalRunner(), work := f"{bucket}/hybrid?region=us-east-1")
    kinds = Counter(name.rpartition(".")[2] for name in files.listdir(work))
    assert kinds == {"json": 2, "safetensors": 2}


UPLOAD = """
import os, shutil, signal, sys, time
from distmono import files
from distmono.files import storage

def copy_half(source, target, size):
    target.write(source.read(int(sys.argv[2])))
    time.sleep(0.2)
    os.kill(os.getpid(), signal.Signals[sys.argv[3]])

signal.signal(signal.SIGINT, signal.default_int_handler)
shutil.copyfileobj = copy_half
files.write_bytes(sys.argv[1], bytes(2 * int(sys.argv[2]) + 1))
"""


@pytest.mark.parametrize(
    ("sent", "stop"), [(0, "SIGINT"), (1000, "SIGINT"), (12 << 20, "SIGINT"), (12 << 20, "SIGKILL")]
)
def test_an_interrupted_upload_leaves_the_old_object(bucket, sent, stop):
    files.write_bytes(uri := f"{bucket}/upload", b"old")
    done = subprocess.run([sys.executable, "-c", UPLOAD, uri, str(sent), stop], capture_output=True)
    assert done.returncode == -signal.Signals[stop], done.stderr
    assert files.read_bytes(uri) == b"old"


def test_a_program_gets_its_local_results_from_the_cluster(cluster, bucket, monkeypatch, capsys):
    monkeypatch.setattr(spreading, "WORTH_A_TASK", 1000)
    system = DARCY.system(DARCY.draw(12, 0)["a"].numpy(), 1.0)
    burgers = dm.Burgers(dm.Grid(16, "periodic"))
    # One expert with enough in a batch for two workers.
    x = np.random.default_rng(0).normal(size=(40, 64, 64))
    options = {"expert": "fno", "options": {"width": 4, "modes": 4}, "leaves": 1, "steps": 12}

    def work():
        model = dm.fit({"x": x, "y": np.tanh(x)}, **options)
        found = dm.solve(system, guess=np.ones((12, 17, 17)), method="multigrid")
        samples = DARCY.sample(40, 0)["u"], burgers.sample(600, 0)["y"]
        return model.predict(x), found.u, found.flux("x0"), found.steps, *samples

    here, teams = work(), []
    monkeypatch.setattr(
        ray_runner, "team_sizes", lambda *a: teams.append(team_sizes(*a)) or teams[-1]
    )
    with runtime.connect(cluster.address):
        with dm.cluster(workers=2, storage=f"{bucket}/work"):
            there = work()
        assert ray.is_initialized()
        assert not holds_workers()
    assert teams == [[2]]
    for ours, theirs, tolerance in zip(here, there, [1e-4, *[1e-9] * 5], strict=True):
        np.testing.assert_allclose(theirs, ours, atol=tolerance)
    shown = capsys.readouterr().err
    assert all(s in shown for s in ("Fitting experts: 1/1", "Solving: 2/2", "Sampling: 2/2"))
    # SeaweedFS keeps emptied folders for a while, so only objects count.
    store, inner = fs.FileSystem.from_uri(f"{bucket}/work")
    left = store.get_file_info(fs.FileSelector(inner, allow_not_found=True, recursive=True))
    assert not [one.path for one in left if one.is_file]


def test_a_nonlinear_problem_is_solved_and_trained_by_the_workers(cluster, tmp_path, capsys):
    (tmp_path / "cube_roots.py").write_text(
        "import os, numpy as np, distmono as dm\n"
        "def residual(u, p):\n"
        "    open(f'{os.path.dirname(__file__)}/pid-{os.getpid()}', 'w').close()\n"
        "    return u**3 - p['a'] * np.array([1, 8])\n"
        "problem = dm.Nonlinear(residual, lambda u, p: np.diag(3 * u**2), [1, 1], {'a': (2, 9)})"
    )
    problem, a = imported("cube_roots:problem", str(tmp_path), {}), np.arange(20) * 7 % 20 + 2
    with runtime.connect(cluster.address), dm.cluster(workers=2, storage=tmp_path):
        solution = dm.solve(problem.system(a=a))
        callers = {path.name for path in tmp_path.glob("pid-*")}
        model = dm.fit_coarse(problem, samples=32)
    assert callers
    assert f"pid-{os.getpid()}" not in callers
    np.testing.assert_allclose(solution.u, np.outer([1, 2], np.cbrt(a)), rtol=1e-7)
    shown = capsys.readouterr().err
    assert all(s in shown for s in ("Solving: 2/2", "snapshots: 1/1", "Fitting the router: 1/1"))
    assert model.predict({"a": 8})[0] == pytest.approx([2, 4], rel=1e-3)
    assert dm.solve(problem.system(a=8), model=model, method="learned").steps <= 2


def test_a_task_is_sent_its_slice_and_not_the_whole_batch():
    system = DARCY.system(DARCY.draw(200, 0)["a"].numpy(), 1.0)
    part = ray.cloudpickle.dumps(tasks.Compact(system.select(slice(2))))
    assert len(part) < len(ray.cloudpickle.dumps(system)) / 20
    np.testing.assert_allclose(
        dm.solve(ray.cloudpickle.loads(part)).u, dm.solve(system).u[:2], 1e-6
    )


def test_a_simulator_runs_in_tasks(cluster, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\ndef draw(rng):\n    x = rng.random()\n"
        "    return {'x': x, 'parent': os.getppid()} if x > 0.2 else os.abort()"
    )
    data = DataSection.of(simulator="own:draw", samples=12, folder=str(tmp_path))
    out, failures = f"{tmp_path}/data.parquet", f"{tmp_path}/failures.json"
    with runtime.connect(cluster.address) as runner:
        simulate(data, out, failures, str(tmp_path), runner)
    x = np.array([np.random.default_rng([0, number]).random() for number in range(12)])
    assert files.read_arrays(out)["x"].tolist() == x[x > 0.2].tolist()
    assert [one["sample"] for one in files.read_json(failures)] == [*np.flatnonzero(x <= 0.2)] != []
    assert os.getpid() not in files.read_arrays(out)["parent"]


def test_a_job_finishes_what_a_killed_driver_began(cluster, bucket, tmp_path, wait_until, afresh):
    """The two drivers hash strings differently, since only the second is a fork."""
    data = {name: field.numpy() for name, field in DARCY.sample(400, 0).items()}
    # Four groups with unrelated outputs, which one expert of output rank 1 cannot give.
    groups = np.random.default_rng(0).normal(size=(2, 4, 17, 17))[:, np.arange(400) % 4]
    data |= {"x": data["a"] + 100 * groups[0], "y": data["u"] + groups[1]}
    files.write_arrays(f"{bucket}/data.parquet", data)
    train = f"distmono train {bucket}/data.parquet --out {bucket}/model --x x --y y --leaves 4"
    train += " --expert coefficient --set options.output_rank=1 --set min_samples=20"
    train += " --set steps=500 --set memory_mb=1 --workers 1"

    def finished():
        work = f"{bucket}/model.distmono-work"
        # Until its first object is whole, a folder on S3 can come and go.
        with suppress(InputError):
            return sum(len(files.listdir(f"{work}/{one}/evidence")) for one in files.listdir(work))
        return 0

    with subprocess.Popen([*train.split(), "--address", cluster.address]) as driver:
        try:
            wait_until(lambda: finished() >= 2 or driver.poll() is not None, pause=0.02)
        finally:
            driver.kill()
    predict = f"distmono predict {bucket}/model {bucket}/data.parquet --out {bucket}/y.h5"
    solve = f"distmono solve {bucket}/data.parquet --problem darcy --out {bucket}/u.parquet"
    script = tmp_path / "job.sh"
    script.write_text(f"set -e\n{train}\n{predict} --address auto\n{solve} --address auto\n")
    log = cluster.submit(tmp_path, ["sh", script.name])

    assert re.search(r"Fitting experts: (\d+)/5", log)[1] in "234"
    assert "Checking the data" in log  # by tasks, since every node can read it
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        settings = {"leaves": 4, "expert": "coefficient", "steps": 500, "min_samples": 20}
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
