"""The router paper's hybrid solver: a network as a corrector, and an LSTM as the router."""

from distmono.hybrid.linear import GreenNetwork, LowRankNetwork
from distmono.networks import register_expert

# By name, so that settings can ask for them and a model folder can rebuild them.
register_expert("green", GreenNetwork)
register_expert("low-rank", LowRankNetwork)
