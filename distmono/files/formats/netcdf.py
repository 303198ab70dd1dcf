"""NetCDF. Version 4 is HDF5, and SciPy reads the classic versions whole."""

from collections.abc import Mapping
from contextlib import ExitStack

import scipy.io

from distmono.core import memory
from distmono.core.errors import InputError
from distmono.files.formats import Column, cf, hdf5
from distmono.files.storage import open_input, shown

KIND = "a NetCDF file"


def read(path: str, stack: ExitStack) -> Mapping[str, Column | InputError]:
    file = stack.enter_context(open_input(path))
    magic = file.read(4)
    if not magic.startswith(b"CDF"):
        return hdf5.read(path, stack, netcdf=True)
    if magic == b"CDF\x05":
        raise InputError(f"{shown(path)} is CDF-5; convert it with `nccopy -k netCDF-4`")
    memory.require(2 * file.seek(0, 2), f"{shown(path)}, which can only be read whole,")
    file.seek(0)
    variables = {}
    for key, stored in stack.enter_context(
        scipy.io.netcdf_file(file, mmap=False)
    ).variables.items():
        attributes = {
            name: getattr(stored, name) for name in cf.ATTRIBUTES if hasattr(stored, name)
        }
        if stored.typecode() != "c":
            variables[key] = cf.Variable(
                stored.shape, stored.dimensions, attributes, stored.data.__getitem__
            )
    return cf.columns(variables, path, netcdf=True)
