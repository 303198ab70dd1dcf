"""Arrays and documents in and out, locally or at any `pyarrow.fs` URI.

Every path is a string, every write is atomic, and every failure is an `InputError` that names
the file.
"""

from distmono.files.datasets import (
    Arrays,
    ArrayWriter,
    array_writer,
    check_writable_format,
    open_arrays,
    read_arrays,
    write_arrays,
)
from distmono.files.documents import (
    read_json,
    read_settings,
    read_tensors,
    write_json,
    write_tensors,
)
from distmono.files.excerpts import Excerpt
from distmono.files.locks import sole_writer
from distmono.files.matrices import read_array, read_matrix, read_sparse, read_system
from distmono.files.storage import (
    about,
    absolute,
    copy,
    each,
    exists,
    is_folder,
    is_local,
    join,
    listdir,
    publish,
    read_bytes,
    remove,
    write_bytes,
)
from distmono.files.tables import read_columns
