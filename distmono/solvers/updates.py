"""How a correction becomes a step: as it is, by a line search, or by a Krylov method.

None of these reads a value back from the device.
"""

import torch
from torch import Tensor

from distmono.core.arrays import dot, norm, per_sample, ratio
from distmono.linalg import Matrix


class Plain:
    """The plain update `u += C(r)` of the greedy-router paper. Nothing stops it from diverging."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    def source(self, residual: Tensor) -> Tensor:
        """Return the vector that the corrector is applied to."""
        return residual

    def step(self, residual: Tensor, correction: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the change of `u`, and its product with the matrix or None if that is unknown."""
        return correction, None


class Guarded(Plain):
    """An exact line search, so that no correction can do harm.

    It minimises the error's energy norm for a definite matrix, and otherwise the residual.
    """

    def step(self, residual: Tensor, correction: Tensor) -> tuple[Tensor, Tensor | None]:
        return self._search(residual, correction, self.matrix.apply(correction))[0], None

    def _search(self, residual: Tensor, direction: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        test = direction if self.matrix.sign else image
        length = per_sample(ratio(dot(test, residual), dot(test, image)), direction)
        return length * direction, length * image


class FlexibleCG(Guarded):
    """Conjugate gradients that allow another, even nonlinear, corrector at each step.

    This is Notay's FCG(1): the line search, along a direction made conjugate to the last one.
    """

    _last: tuple[Tensor, Tensor] | None = None

    def step(self, residual: Tensor, correction: Tensor) -> tuple[Tensor, Tensor]:
        if self._last is not None:
            last, image = self._last
            overlap = ratio(dot(image, correction), dot(image, last))
            correction = correction - per_sample(overlap, last) * last
        self._last = correction, self.matrix.apply(correction)
        return self._search(residual, *self._last)


class FlexibleGMRES(Plain):
    """Restarted flexible GMRES, in the adaptive simpler form of Jiranek and Rozloznik.

    Unlike the Arnoldi form it has the iterate and the residual at every step, which routers need.
    It corrects the residual while that falls, and otherwise the newest basis vector, so it
    gets past the stagnation at which GCR breaks down.
    """

    RESTART = 100

    def __init__(self, matrix: Matrix) -> None:
        super().__init__(matrix)
        self._count = 0
        self._stagnant: Tensor | None = None

    def source(self, residual: Tensor) -> Tensor:
        if self._stagnant is None:
            return residual
        newest = self._images[:, self._count - 1].reshape(residual.shape)
        return torch.where(per_sample(self._stagnant, residual), newest, residual)

    def step(self, residual: Tensor, correction: Tensor) -> tuple[Tensor, Tensor]:
        direction, image = correction.flatten(1), self.matrix.apply(correction).flatten(1)
        self._make_room(image)
        # One pass of Gram-Schmidt leaves the basis a little skew, so the residual keeps parts along
        # it and would stall. They are taken out in the same pass over memory.
        images, directions = self._images[:, : self._count], self._directions[:, : self._count]
        overlaps = (torch.stack([image, residual.flatten(1)], 1).conj() @ images.mT).conj()
        old_image, missed_image = (overlaps @ images).unbind(1)
        old_direction, missed_direction = (overlaps @ directions).unbind(1)
        before, image, direction = norm(image), image - old_image, direction - old_direction
        size = norm(image)
        new = size > 1e-8 * before  # Less would magnify round-off in the direction too much.
        scale = torch.where(new, 1 / size, 0)[:, None]
        direction, image = scale * direction, scale * image
        self._directions[:, self._count], self._images[:, self._count] = direction, image
        self._count += 1
        length = dot(image, residual)[:, None]
        self._stagnant = new & (length[:, 0].abs() < 0.1 * norm(residual))
        change = missed_direction.addcmul(length, direction), missed_image.addcmul(length, image)
        return change[0].view_as(residual), change[1].view_as(residual)

    def _make_room(self, like: Tensor) -> None:
        self._count %= self.RESTART
        if self._stagnant is None:
            self._directions, self._images = like.new_empty(2, len(like), 16, like.shape[1])
        elif self._count == self._images.shape[1]:
            self._directions, self._images = (
                torch.cat([basis, torch.empty_like(basis)], dim=1)
                for basis in (self._directions, self._images)
            )


UPDATES = {"plain": Plain, "guarded": Guarded, "cg": FlexibleCG, "gmres": FlexibleGMRES}
