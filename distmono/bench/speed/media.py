"""Systems from outside the built-in families: users' matrices, and measured media."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import scipy.sparse

from distmono import files
from distmono.core.arrays import Fields
from distmono.core.grid import Grid
from distmono.problems import Darcy
from distmono.solvers import System


@dataclass
class FiniteElements:
    """Quadratic triangles on a disc, by default 8,065 unknowns, with a log-normal coefficient."""

    refinements: int = 5

    @cached_property
    def _basis(self) -> Any:
        import skfem

        return skfem.Basis(skfem.MeshTri.init_circle(self.refinements), skfem.ElementTriP2())

    def draw(self, count: int, seed: int) -> Fields:
        import skfem

        basis, rng = self._basis, np.random.default_rng(seed)
        form = skfem.BilinearForm(lambda u, v, w: w.a * (u.grad * v.grad).sum(0))
        inside = basis.complement_dofs(basis.get_dofs())
        coefficients = rng.lognormal(size=(count, basis.nelems, 1)) * np.ones(basis.dx.shape)
        matrices = [
            form.assemble(basis, a=a)[inside][:, inside].sorted_indices() for a in coefficients
        ]
        f = skfem.LinearForm(lambda v, _: v).assemble(basis)[inside]
        return {"matrices": np.array(matrices), "f": f}

    def system(self, matrices: np.ndarray, f: np.ndarray) -> System:
        return System(list(matrices), f)


@dataclass(frozen=True)
class Upwind:
    """First-order upwind transport along a cube's diagonal, at a cell Peclet number of 5."""

    points: int = 26

    def draw(self, count: int, seed: int) -> Fields:
        line = scipy.sparse.diags_array([-6, 7, -1.0], offsets=[-1, 0, 1], shape=(self.points,) * 2)
        matrix = scipy.sparse.csr_array(reduce(scipy.sparse.kronsum, [line] * 3))
        return {"matrices": np.array([matrix] * count), "f": np.ones(self.points**3)}

    system = FiniteElements.system


@dataclass(frozen=True)
class Reservoir:
    """Flow along SPE10's long axis, through vertical sections or the `whole` model.

    The file has `kx_md` and `kz_md` as (layer, y, x), and a cell's size in `cell_m`.
    """

    path: str
    whole: bool

    def draw(self, count: int, seed: int) -> Fields:
        data = files.read_arrays(self.path)
        kx, kz = (data[name].astype(float) for name in ("kx_md", "kz_md"))
        if not self.whole:
            kx, kz = (np.moveaxis(k, 2, 0)[:count].copy() for k in (kx, kz))
        return {"kx": kx, "kz": kz, "cell": data["cell_m"][: 2 + self.whole]}

    def system(self, kx: np.ndarray, kz: np.ndarray, cell: np.ndarray) -> System:
        shape, sides = kx.shape[-len(cell) :], ["neumann", "dirichlet", "neumann"][: len(cell)]
        darcy = Darcy(Grid(shape, sides, cell * shape, "centres"), mean="harmonic")
        return darcy.system(
            dict(zip("xyz", [kz, kx, kx][: len(cell)], strict=False)), 0.0, boundary={"y0": 1}
        )


@dataclass(frozen=True)
class Electrode:
    """Diffusion through the pores, which are 0 in the file's `labels`: `whole`, or in slices."""

    path: str
    whole: bool = True

    def draw(self, count: int, seed: int) -> Fields:
        pores = files.read_arrays(self.path)["labels"] == 0
        return {"pores": pores if self.whole else np.moveaxis(pores, 2, 0)[:count].copy()}

    def system(self, pores: np.ndarray) -> System:
        shape = pores.shape[not self.whole :]
        grid = Grid(shape, ["dirichlet", "neumann", "neumann"][: len(shape)], placement="centres")
        return Darcy(grid, (0, 1), "harmonic").system(pores, 0.0, boundary={"x0": 1})


@dataclass(frozen=True)
class TwoPhases:
    """Slices of the electrode, mirrored to 256 x 256, whose solid conducts 1e-4 times as well."""

    path: str

    def draw(self, count: int, seed: int) -> Fields:
        pores = np.moveaxis(files.read_arrays(self.path)["labels"] == 0, 2, 0)[::8][:count]
        widths = [(0, 0), *((0, max(0, 256 - n)) for n in pores.shape[1:])]
        return {"a": np.where(np.pad(pores, widths, "symmetric"), 1, 1e-4)}

    def system(self, a: np.ndarray) -> System:
        grid = Grid(a.shape[1:], ["dirichlet", "neumann"], placement="centres")
        return Darcy(grid, mean="harmonic").system(a, 0.0, boundary={"x0": 1})
