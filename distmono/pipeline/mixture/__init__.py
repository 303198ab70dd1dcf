"""Training a mixture: survey the data, grow a tree, shard, fit every node, and prune."""

from distmono.pipeline.mixture.local import fit, retrain
from distmono.pipeline.mixture.settings import MixtureSettings
from distmono.pipeline.mixture.stages import prepare, train

__all__ = ["MixtureSettings", "fit", "prepare", "retrain", "train"]
