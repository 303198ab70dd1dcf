"""Install a wheel into a new environment, and run a job with it from another folder.

The environment borrows this one's dependencies, but not its copy of distmono.
"""

import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

SHRINK_THE_EXAMPLE = """
import pathlib, sys, yaml, distmono
from distmono.job import read_config
package = pathlib.Path(distmono.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
job = read_config("darcy").model_dump(mode="json", include={"problem", "mixture"})
job["problem"]["grid"], job["mixture"]["steps"], job["data"] = [9, 9], 50, {"samples": 100}
pathlib.Path("job.yaml").write_text(yaml.safe_dump(job))
"""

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
print("The wheel installs and runs a job.")
