"""How a convolution is padded: round a periodic axis, and with zeros beyond the others."""

from distmono.core.grid import Grid


def paddings(grid: Grid, kernel: int) -> tuple[list[int], list[int]]:
    """Return the widths for a circular `pad`, and those for the convolution's own zero padding.

    The first has two entries an axis, from the last axis, and the second has one, from the first.
    """
    reach = kernel // 2
    circular = []
    for periodic in reversed(grid.periodic):
        circular += [reach, reach] if periodic else [0, 0]
    return circular, [0 if periodic else reach for periodic in grid.periodic]
