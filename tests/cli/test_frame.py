import os
import pkgutil
import signal
import subprocess
import sys

import pytest

from distmono import files
from distmono.cli import commands, display, main, options, suites
from distmono.core.errors import InputError

COMMAND = """
import os
from distmono import files
from distmono.cli import options

def command(out: str, stop: int = 0, overwrite: options.Overwrite = False):
    options.check_output(out, overwrite)
    with files.array_writer(out) as writer:
        writer.append({"x": [1.0]})
        if stop:
            os.kill(os.getpid(), stop)
"""


@pytest.fixture
def run(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "write_one.py").write_text(COMMAND)
    monkeypatch.setattr(commands, "__path__", [str(folder)])

    def status(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["write-one", *map(str, arguments)])
        return stop.value.code

    return status


def test_bad_input_is_one_line_and_status_two(run, tmp_path, capsys):
    out = tmp_path / "[b]x.h5"
    assert (run(out), run(out, "--overwrite"), run(out)) == (0, 0, 2)
    message = f"error: {out} exists; choose another --out, or add --overwrite\n"
    assert capsys.readouterr() == ("", message)


@pytest.fixture
def foreground():
    """A shell starts a background job with SIGINT ignored, and Python leaves it so."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("foreground")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_leaves_nothing(run, tmp_path, capsys, stop):
    assert run(tmp_path / "x.h5", "--stop", int(stop)) == 128 + stop
    assert os.listdir(tmp_path) == []
    assert "Traceback" not in capsys.readouterr().err


def test_an_empty_folder_is_a_free_output(tmp_path):
    options.check_output(str(tmp_path), overwrite=False)
    files.write_json(f"{tmp_path}/a.json", 1)
    with pytest.raises(InputError, match="exists"):
        options.check_output(str(tmp_path), overwrite=False)


def test_help_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "distmono", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "scipy", "matplotlib"}


@pytest.mark.parametrize(("package", "prefix"), [(commands, []), (suites, ["bench"])])
def test_every_commands_help_has_an_example(package, prefix, capsys):
    for module in pkgutil.iter_modules(package.__path__):
        with pytest.raises(SystemExit):
            main([*prefix, module.name, "--help"])
        assert f"\n    {' '.join(['distmono', *prefix, module.name])} " in capsys.readouterr().out


def test_a_log_gets_few_lines(capsys):
    with display.progress() as progress:
        for done in range(1001):
            progress("Solving", done, 1000)
    lines = [line.split(" (")[0] for line in capsys.readouterr().err.splitlines()]
    assert lines == ["Solving: 0/1000", "Solving: 1000/1000"]
