"""Trees that assign each input to a leaf, whatever kind of expert the leaf holds."""

from distmono.trees.familiar import Envelopes, Probe
from distmono.trees.prediction import Prediction
from distmono.trees.tree import Tree, grow
