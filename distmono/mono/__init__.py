"""The mixture of neural operators: a tree assigns each input to a leaf, whose expert answers."""

from distmono.mono.experts import Experts
from distmono.mono.familiar import Envelopes, Probe
from distmono.mono.layout import Layout
from distmono.mono.mixture import Leaf, MoNO, Prediction
from distmono.mono.tree import Tree, grow

__all__ = ["Envelopes", "Experts", "Layout", "Leaf", "MoNO", "Prediction", "Probe", "Tree", "grow"]
