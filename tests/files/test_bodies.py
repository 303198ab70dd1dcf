import ast
import gc
import io
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from distmono.core.errors import InputError
from distmono.files import bodies


def arrow(table, **options):
    output = io.BytesIO()
    with pa.ipc.new_stream(output, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table, max_chunksize=1)
    return output.getvalue()


@pytest.mark.parametrize("kind", bodies.TYPES)
@given(hnp.arrays(st.sampled_from(["f4", "f8", "c16", "?"]), hnp.array_shapes(max_dims=3)))
def test_arrays_and_numbers_come_back(kind, x):
    x = np.nan_to_num(x)
    back = bodies.decode(bodies.encode({"x": x, "rtol": 1e-8}, kind), kind)
    np.testing.assert_array_equal(back["x"], x)
    assert (back["x"].shape, back["rtol"].item()) == (x.shape, 1e-8)


@pytest.mark.parametrize("kind", bodies.TYPES)
@given(st.data())
def test_a_damaged_body_is_read_or_refused(kind, data):
    body = bytearray(bodies.encode({"x": np.ones((2, 3))}, kind))
    position = data.draw(st.integers(0, len(body) - 1))
    body[position] = data.draw(st.integers(0, 255))
    for damaged in (body, body[:position]):
        try:
            arrays = bodies.decode(bytes(damaged), kind, 10_000)
        except InputError:
            continue
        assert sum(array.nbytes for array in arrays.values()) <= 10_000


def test_plain_arrow_lists_in_several_batches():
    body = arrow(pa.table({"x": [[1.0, 2.0], [3.0, 4.0]]}))
    assert bodies.decode(body, bodies.ARROW)["x"].tolist() == [[1, 2], [3, 4]]


def test_a_small_body_cannot_unpack_to_a_large_one():
    packed = io.BytesIO()
    np.savez_compressed(packed, x=np.zeros(10**5))
    with pytest.raises(bodies.TooLarge, match="unpacks to"):
        bodies.decode(packed.getvalue(), bodies.NPZ, 10_000)
    with pytest.raises(InputError, match="without compression"):
        bodies.decode(arrow(pa.table({"x": [0.0]}), compression="zstd"), bodies.ARROW)
    with pytest.raises(InputError, match="x must hold numbers"):
        bodies.decode(arrow(pa.table({"x": pa.nulls(2)})), bodies.ARROW)


@pytest.mark.parametrize("x", ["[[1], [1, 2]]", '[1, "2"]', "[null]", "{}", "1" + "0" * 400])
def test_json_that_is_no_array_names_the_field(x):
    with pytest.raises(InputError, match="x is not a rectangular array"):
        bodies.decode(b'{"x": %s}' % x.encode(), bodies.JSON)


def test_threads_read_numpys_headers_at_once():
    """A collection in mid-parse lets another thread run, as one that closes a socket does."""
    body, others = bodies.encode({"x": np.arange(3)}, bodies.NPZ), []

    def read():
        return bodies.decode(body, bodies.NPZ)["x"].tolist()

    def interrupt(*_):
        if sys._getframe(1).f_code is ast.parse.__code__ and len(others) < 10:
            others.append(pool.submit(read))
            wait(others, timeout=0.02)

    threshold = gc.get_threshold()
    with ThreadPoolExecutor(1) as pool:
        gc.callbacks.append(interrupt)
        gc.set_threshold(1, 10**6, 10**6)
        try:
            assert read() == [0, 1, 2]
        finally:
            gc.set_threshold(*threshold)
            gc.callbacks.remove(interrupt)
    assert all(other.result() == [0, 1, 2] for other in others)
