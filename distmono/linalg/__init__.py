"""Batched matrices and their compiled kernels."""

from distmono.linalg.matrix import ALL, Matrix, Rows, take
from distmono.linalg.sparse import Sparse
from distmono.linalg.stencil import Stencil
