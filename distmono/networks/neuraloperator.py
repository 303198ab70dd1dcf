"""The FNO of the neuraloperator package: somebody else's `nn.Module` as an expert."""

from torch import nn

from distmono.core.errors import InputError
from distmono.networks.space import Space


def neuraloperator_fno(
    source: Space, target: Space, modes: int = 8, width: int = 24, depth: int = 4
) -> nn.Module:
    """Build neuraloperator's FNO. `modes` counts wavenumbers of one sign, as in distmono's own."""
    try:
        from neuralop.models import FNO
    except ImportError as error:
        raise InputError("this expert needs: pip install 'distmono[neuraloperator]'") from error
    if source.points.shape != target.points.shape:
        raise InputError("neuraloperator's FNO needs its input and output on one grid")
    return FNO(
        n_modes=tuple(min(2 * modes, n) for n in source.points.shape),
        in_channels=source.channels,
        out_channels=target.channels,
        hidden_channels=width,
        n_layers=depth,
    )
