from distmono.backends.numba import compiler


def test_a_kernel_with_nowhere_to_be_cached_runs_and_says_so(caplog):
    """numba finds no folder for code without a file, as it finds none on a read-only system."""
    names = {"__name__": "distmono.somewhere"}
    exec("def double(x): return 2 * x", names)
    compiler._announce.cache_clear()
    assert compiler.kernel(names["double"])(21) == 42
    assert "Compiling distmono's kernels" in caplog.text
    assert "NUMBA_CACHE_DIR" in caplog.text
