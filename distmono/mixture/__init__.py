"""The mixture of neural operators: a tree assigns each input to a leaf, whose expert answers."""

from distmono.mixture.encoding import Encoding
from distmono.mixture.experts import Experts
from distmono.mixture.inputs import Inputs
from distmono.mixture.mixture import Leaf, MoNO
from distmono.mixture.symmetry import Symmetries
