"""Batched matrices, each of which declares what it is."""

from distmono.linalg.affine import Affine, Terms
from distmono.linalg.matrix import ALL, Matrix, Product, Rows, take
from distmono.linalg.sparse import Sparse
from distmono.linalg.stencil import Stencil
