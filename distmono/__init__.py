"""Solve one PDE thousands of times.

The names in `__init__.pyi` are the public interface. Each is imported on first use, so that
`import distmono` costs neither torch nor Ray.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
