"""Where the two methods meet: networks as correctors, and the router that is learned."""

from distmono.learned.corrector import NeuralCorrector
from distmono.learned.examples import Examples
from distmono.learned.hybrid import Hybrid
from distmono.learned.linear import GreenNetwork, LowRankNetwork
from distmono.learned.router import LearnedRouter
from distmono.learned.settings import HybridSettings
from distmono.networks import register_expert

__all__ = ["Examples", "Hybrid", "HybridSettings", "LearnedRouter", "NeuralCorrector"]

# By name, so that settings can ask for them and a model folder can rebuild them.
register_expert("green", GreenNetwork)
register_expert("low-rank", LowRankNetwork)
