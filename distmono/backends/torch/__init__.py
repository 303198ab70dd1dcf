"""The reference backend, in plain torch. Other backends override its kernels, and match them."""

from typing import Any

from distmono.backends.torch import affine, mixture, multigrid, products, recurrence


class Backend:
    """The reference implementation of every kernel, which runs on any device.

    Attributes:
        asynchronous: Whether reading a value makes the host wait, so that loops should seldom do
            so.
        block_unknowns: How many unknowns of a batch are solved for at a time.
        cycle_launches: The time of a small multigrid cycle on a GPU, in kernel launches, roughly.
    """

    asynchronous = True
    block_unknowns = 2**23
    cycle_launches = 500

    stencil_product = staticmethod(products.stencil_product)
    stencil_measure = staticmethod(products.stencil_measure)
    stencil_pieces = staticmethod(products.stencil_pieces)
    sparse_survey = staticmethod(products.sparse_survey)
    sparse_measure = staticmethod(products.sparse_measure)
    sparse_product = staticmethod(products.sparse_product)
    forward_substitution = staticmethod(products.forward_substitution)
    affine_product = staticmethod(affine.affine_product)
    affine_measure = staticmethod(affine.affine_measure)
    dense_solve = staticmethod(affine.dense_solve)
    reduced_answers: Any = None  # None leaves it to the batched products of a `Hierarchy`.
    recur = staticmethod(recurrence.recur)
    multigrid_cycle = staticmethod(multigrid.multigrid_cycle)
    multigrid_cg = staticmethod(multigrid.multigrid_cg)
    shift = staticmethod(mixture.shift)
    phases = staticmethod(mixture.phases)
    likest = staticmethod(mixture.likest)
    permute = staticmethod(mixture.permute)
    descend = staticmethod(mixture.descend)
    ask_experts = staticmethod(mixture.ask_experts)
    spectral_answers: Any = None  # None leaves it to the steps above, one after another.
