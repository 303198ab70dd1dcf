import subprocess
import sys

import distmono as dm


def test_every_public_name_exists():
    assert all(getattr(dm, name).__name__ == name for name in dm.__all__)


def test_the_library_never_imports_ray():
    program = (
        "import sys; from distmono import *; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    )
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert shown.strip() == "['torch']"
