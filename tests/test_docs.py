"""The manual's examples run, and its links lead somewhere.

The examples of serving.md and clusters.md need servers, and are covered under runtime/. Those of
mixture.md run in mixture/test_training.py, which also checks their results.
"""

import re
import shlex
from pathlib import Path

import pytest

import distmono as dm
from distmono.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "with_commands"),
    [
        ("README.md", False),
        ("docs/formats.md", True),
        ("docs/api.md", False),
        ("docs/nonlinear.md", False),
        ("docs/payoff.md", False),
        ("docs/routing.md", False),
        ("docs/solving.md", True),
        ("docs/time.md", False),
        pytest.param("docs/tutorial.md", True, marks=pytest.mark.ray),
    ],
)
def test_examples_run(name, with_commands, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks(ROOT / name):
        if language == "python":
            exec(code, names)
        elif language == "sh" and with_commands:
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line)
                with pytest.raises(SystemExit) as stop:
                    main(arguments)
                assert (program, stop.value.code) == ("distmono", 0), line
    assert names


def test_the_example_jobs_are_valid(tmp_path):
    from distmono.job import read_config

    found = blocks(ROOT / "docs/jobs.md")
    for text in (text for language, text in found if language == "yaml"):
        (tmp_path / "job.yaml").write_text(text)
        config = read_config(str(tmp_path / "job.yaml"))
        assert config.mixture or config == read_config("family")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_page_names_all_that_is_public():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in dm.__all__ if not re.search(rf"`{name}\b", text)] == []
