"""Install a wheel into a new environment, run a job with it from another folder, and serve that.

The environment borrows this one's dependencies, but not its copy of distmono. Every process starts
as a user's would, and none is a fork of the tests' server.
"""

import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import numpy as np

import distmono as dm

SHRINK_THE_EXAMPLE = """
import pathlib, sys, yaml, distmono
from distmono.job import read_config
package = pathlib.Path(distmono.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
job = read_config("darcy").model_dump(mode="json", include={"problem", "mixture"})
job["problem"]["grid"], job["mixture"]["steps"], job["data"] = [9, 9], 50, {"samples": 100}
pathlib.Path("job.yaml").write_text(yaml.safe_dump(job))
"""


def check_service(command, model):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    serve = [command, "serve", model, f"--port={port}", "--pools=1"]
    with subprocess.Popen(serve, cwd=model.parent, stdout=subprocess.PIPE, text=True) as service:
        try:
            assert service.stdout.readline().startswith("Serving at")
            client, data = (
                dm.Client(f"http://127.0.0.1:{port}"),
                dm.Darcy(dm.Grid((9, 9))).sample(2, 0),
            )
            predicted, solved = client.predict(data["a"]), client.solve(a=data["a"], f=1.0)
        finally:
            service.send_signal(signal.SIGINT)
    assert service.returncode == 0
    np.testing.assert_allclose(predicted["y"], dm.load(model).predict(data["a"]), atol=1e-5)
    np.testing.assert_allclose(solved["u"], data["u"], atol=1e-8)


with tempfile.TemporaryDirectory() as folder:
    home = Path(folder, "environment")
    venv.create(home)
    python, wheel = home / "bin/python", Path(sys.argv[1]).resolve()
    install = ["--python", python, "install", "--quiet", "--no-index", "--no-deps", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    subprocess.run([python, "-c", SHRINK_THE_EXAMPLE], cwd=folder, check=True)
    subprocess.run(
        [home / "bin/distmono", "run", "job.yaml", "--out", "out"], cwd=folder, check=True
    )
    assert Path(folder, "out/report.html").exists()
    check_service(home / "bin/distmono", Path(folder, "out/model"))
print("The wheel installs, runs a job and serves its model.")
