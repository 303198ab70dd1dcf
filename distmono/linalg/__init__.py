"""Batched matrices that declare their properties, such as symmetry and definiteness."""

from distmono.linalg.affine import Affine, Terms
from distmono.linalg.matrix import ALL, Matrix, Product, Rows, take
from distmono.linalg.sparse import Sparse
from distmono.linalg.stencil import Stencil
