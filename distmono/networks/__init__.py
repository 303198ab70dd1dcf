"""Neural operators as torch modules: (batch, channels, *grid) in, (batch, channels, *grid) out."""

from distmono.networks.blueprint import Blueprint, load_weights, register_expert, weights
from distmono.networks.coefficient import CoefficientNetwork
from distmono.networks.cycle import CycleNetwork
from distmono.networks.deeponet import DeepONet
from distmono.networks.finite_rank import FiniteRankNetwork
from distmono.networks.fitting import Schedule, optimise
from distmono.networks.fno import FNO
from distmono.networks.interpolant import Interpolant
from distmono.networks.losses import RelativeLoss
from distmono.networks.space import Entries, Space
