import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from distmono.backends.numba import compiler


def test_a_kernel_with_nowhere_to_be_cached_runs_and_says_so(caplog):
    """numba finds no folder for code without a file, as it finds none on a read-only system."""
    names = {"__name__": "distmono.somewhere"}
    exec("def double(x): return 2 * x", names)
    compiler._announce.cache_clear()
    assert compiler.kernel(names["double"])(21) == 42
    assert "Compiling distmono's kernels" in caplog.text
    assert "NUMBA_CACHE_DIR" in caplog.text


def scaling(folder, factor):
    """A kernel from the file `scaling.py`, as a new process would find it."""
    path, source = folder / "scaling.py", f"def scale(x):\n    return x * {factor}\n"
    if not path.exists() or path.read_text() != source:
        path.write_text(source)
    names = {"__name__": "builtins"}
    exec(compile(source, str(path), "exec"), names)
    return compiler.kernel(names["scale"])


@contextmanager
def room_for(size):
    """Make every write fail that would take a file past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [0, 4000], ids=["for nothing", "for the index alone"])
def test_a_full_disk_neither_stops_a_kernel_nor_revives_its_old_code(tmp_path, caplog, room):
    assert scaling(tmp_path, 2)(21) == 42
    edited = scaling(tmp_path, 100)
    compiler._report_unsaved.cache_clear()
    with room_for(room):
        found = edited(21)
    assert found == 2100
    assert "cannot be kept" in caplog.text
    assert scaling(tmp_path, 100)(21) == 2100


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cache_that_is_cut_short_is_written_again(tmp_path, suffix):
    first = scaling(tmp_path, 2)
    first(21)
    (file,) = Path(first.stats.cache_path).glob(f"scaling.*.{suffix}")
    file.write_bytes(file.read_bytes()[:40])
    second, third = scaling(tmp_path, 2), scaling(tmp_path, 2)
    assert second(21) == third(21) == 42
    assert (len(second.stats.cache_hits), len(third.stats.cache_hits)) == (0, 1)
