"""The main job: from a configuration to a model folder and a report."""

from distmono.job.config import Config, read_config
from distmono.job.folder import claim
from distmono.job.stages import run
