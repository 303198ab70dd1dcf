import base64
import io
import re

import matplotlib.image
import numpy as np
import pytest
import scipy.signal
import scipy.sparse
from scipy.sparse.linalg import spsolve

import distmono as dm
from distmono import files, job
from distmono.job import leaves, response, sweep
from distmono.job.report import Report
from distmono.job.sweep import SweepSection
from distmono.problems.membrane import Membrane
from distmono.work.local_runner import LocalRunner

OPTIONS = {"cells": 12, "frequencies": [3, 9], "stiffness": [1, 2]}
JOB = {
    "problem": {"name": "membrane", "options": OPTIONS},
    "coarse": {"rtol": 1e-5, "samples": 2048, "leaves": 8},
    "sweep": {"points": {"frequency": 60, "stiffness": 7}},
    "benchmark": {"systems": 16, "tolerances": [1e-5]},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep, "_BLOCK", 250)
        summary = job.run(job.Config.of(**JOB), str(out), LocalRunner())
    return out, "\n".join(summary)


def exact(family, stiffness, frequency):
    outside, inside, mass = family.matrices
    matrix = outside + stiffness * inside - (1 - 0.02j) * frequency**2 * mass
    return family.outputs @ spsolve(matrix.tocsc(), family.f.astype(complex))


def test_the_file_holds_each_points_verified_output(run):
    found, family = files.read_arrays(str(run[0] / "sweep.npz")), Membrane(**OPTIONS).family()
    np.testing.assert_allclose(found["frequency"][:60], np.geomspace(3, 9, 60))
    np.testing.assert_allclose(found["stiffness"][::60], np.geomspace(1, 2, 7))
    assert found["converged"].all()
    assert found["residual"].max() <= 1e-5
    for row in range(0, 420, 23):
        wanted = exact(family, found["stiffness"][row], found["frequency"][row])
        np.testing.assert_allclose(found["outputs"][row], wanted, rtol=1e-4)
    assert re.search(r"420 of 420 samples verified .* by their leaf", run[1])


def test_the_uniform_membrane_resonates_at_its_eigenfrequencies(run):
    found = files.read_arrays(str(run[0] / "sweep.npz"))
    peaks = scipy.signal.find_peaks(abs(found["outputs"][:60, 0]))[0]
    np.testing.assert_allclose(found["frequency"][peaks[:2]], np.pi * np.sqrt([2, 5]), rtol=0.02)


def test_the_report_gives_its_findings_in_plain_words(run):
    page = (run[0] / "report.html").read_text()
    words = re.sub(r"<img[^>]*>", "", page)
    assert not re.search(r"modelled|guess|(?<!critical )path", words)
    assert words.count("420 of 420") == 1
    assert re.search(r"One reduced basis of \d+ vectors, with \d+ leaves", words)
    picture = base64.b64decode(re.search(r'base64,([^"]*)', page)[1])
    assert matplotlib.image.imread(io.BytesIO(picture)).std() > 0.1


class Figures(Report):
    def figure(self, figure, description, dpi=110):
        figure.draw_without_rendering()
        self.axes = [*getattr(self, "axes", []), *figure.axes]


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ({"points": {"frequency": 5, "stiffness": 9}}, ("stiffness", "frequency")),
        ({"points": {"frequency": 40, "stiffness": 1}}, ("frequency", "magnitude of the output")),
        ({"points": {"frequency": 1, "stiffness": 1}}, ("magnitude of the output", "samples")),
        ({"samples": 50}, ("magnitude of the output", "samples")),
    ],
)
def test_every_kind_of_sweep_has_a_picture_with_named_axes(run, settings, labels, tmp_path):
    folder, section, report = str(run[0] / "model"), SweepSection(**settings), Figures("")
    model, file = dm.load(folder), str(tmp_path / "sweep.npz")
    swept = sweep.run(section, model.problem, 1e-5, folder, file, LocalRunner())
    response.section(report, [], model, section, swept, 1e-5)
    assert (report.axes[0].get_xlabel(), report.axes[0].get_ylabel()) == labels
    assert len(files.read_arrays(file)["outputs"]) == section.count


def test_the_leaves_are_drawn_over_the_parameters_that_matter_most(run):
    model, report = dm.load(run[0] / "model"), Figures("")
    leaves.section(report, [], model.accelerators[0], model.problem, 32, 1e-5)
    assert (report.axes[0].get_xlabel(), report.axes[0].get_ylabel()) == ("frequency", "stiffness")


def test_a_sample_that_fails_is_counted_and_marked(run, tmp_path):
    folder, section, file = str(run[0] / "model"), SweepSection(samples=3), f"{tmp_path}/sweep.npz"
    model = dm.load(folder)
    swept = sweep.run(section, model.problem, 1e-19, folder, file, LocalRunner())
    (summary,) = response.section(Report(""), [], model, section, swept, 1e-19)
    assert "0 of 3 samples verified" in summary
    assert not files.read_arrays(file)["converged"].any()


def test_a_users_file_is_not_replaced_by_a_sweep(tmp_path):
    (tmp_path / "sweep.npz").write_text("mine")
    with pytest.raises(dm.InputError, match=r"holds sweep\.npz"):
        job.claim(job.Config.of(**JOB), str(tmp_path), overwrite=True)


def bar(**options):
    terms = [scipy.sparse.eye_array(3)]
    return {"name": "family", "options": {"matrices": terms, "f": np.ones(3), **options}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sweep": {}}, "either points"),
        ({"sweep": {"points": {"frequency": 9}}}, "a count for each of stiffness, frequency"),
        ({"sweep": {"points": {"frequency": 10**4, "stiffness": 10**4}}}, "the limit is"),
        ({"problem": bar(ranges=[(1, 2)])}, "a family with outputs"),
        ({"problem": bar(ranges=[(1, 2)], outputs=np.ones((1, 3)))}, "named parameters"),
        ({"coarse": ..., "mixture": {}}, "needs a coarse section"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(change, message):
    settings = {key: section for key, section in (JOB | change).items() if section is not ...}
    with pytest.raises(dm.InputError, match=message):
        job.Config.of(**settings)


def test_the_demo_sweeps_a_million_pairs():
    assert job.read_config("family").sweep.count == 10**6


def test_a_mixture_of_a_named_family_takes_its_parameters(tmp_path):
    parts = {"data": {"samples": 60}, "mixture": {"leaves": 1, "expert": "interpolant"}}
    config = job.Config.of(problem=JOB["problem"], benchmark=JOB["benchmark"], **parts)
    job.run(config, str(tmp_path), LocalRunner())
    assert dm.load(tmp_path / "model").predict({"stiffness": [1], "frequency": [3]}).shape == (
        1,
        121,
    )
