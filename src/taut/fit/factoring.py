"""Fit low-rank and block low-rank factors to the outputs that a matrix gives, rather than to its weights."""

from dataclasses import dataclass

import numpy as np

from taut.fit import lapack
from taut.fit.method import Method, Site
from taut.fit.rotated import Rotated
from taut.fit.rounding import normalized
from taut.formats.composite import Blocks, Chain, Coupling, Gather
from taut.formats.matrix import Matrix

_ROOT_DAMPING = 1e-3
_RIDGE = 1e-6


def moment_root(moment: np.ndarray) -> np.ndarray:
    """Return a lower triangular L with L L^T near the Hessian, up to a factor. Each channel is damped by its size."""
    energy = moment.diagonal().astype(np.float64)
    sizes = np.sqrt(energy + 1e-8 * (energy.mean() or 1.0))
    alike = moment / sizes / sizes[:, None]
    np.fill_diagonal(alike, 1 + _ROOT_DAMPING)
    return np.asarray(np.linalg.cholesky(alike) * (sizes / np.median(sizes))[:, None], np.float32)


def truncate(weights: np.ndarray, weighted: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (V, V^T W), where V holds the `rank` leading left singular vectors of `weighted`.

    `weighted` is W times a root of the Hessian. The result is the best map of this rank for those inputs, and it needs
    no inverse.
    """
    matrix = weighted.astype(np.float64)
    tall = matrix.shape[0] > matrix.shape[1]
    gram = matrix.T @ matrix if tall else matrix @ matrix.T
    energies, vectors = (part[..., ::-1][..., :rank] for part in lapack.eigh(gram))
    energies = np.where(energies > 1e-14 * energies[0], energies, np.inf)
    # Computing this as a product with the matrix keeps a row of zeros exactly zero.
    left = (matrix @ vectors / np.sqrt(energies) if tall else matrix @ (matrix.T @ vectors) / energies).astype(
        np.float32
    )
    return left, left.T @ weights


def store_factor(factor: np.ndarray, bits: int, site: Site) -> Matrix:
    return Rotated(bits, scale_tries=2, calibrated=False).fit(factor, Site(site.name, [factor], None, site.device))


def balanced(left: np.ndarray, right: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split each component's size evenly between the factors, so that neither rounds the small ones away."""
    strengths = np.linalg.norm(right * sizes, axis=1)
    shares = np.sqrt(np.maximum(strengths / (strengths.max() or 1), 1e-6))
    return left * shares, right / shares[:, None]


@dataclass(frozen=True)
class Factored(Method):
    share: float = 0.75  # The factors have this share of the matrix's number of weights.
    bits: int = 8

    def __post_init__(self) -> None:
        self.require_between("share", 0, 2)
        self.require("bits", range(2, 9))

    @property
    def needs_inputs(self) -> bool:
        return True

    def rank(self, outputs: int, inputs: int) -> int:
        """Return the rank that meets `share`. Above 32 it is a multiple of 32, to which the kernels pad anyway."""
        rank = self.share * outputs * inputs / (outputs + inputs)
        return min(32 * round(rank / 32) if rank > 32 else max(1, round(rank)), outputs, inputs)


@dataclass(frozen=True)
class LowRank(Factored):
    """A product of two thin matrices, from an SVD that is weighted by the inputs."""

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        (rows, scale), root = normalized(weights), site.share(LowRank, lambda: moment_root(site.moment))
        left, right = balanced(*truncate(rows, rows @ root, self.rank(*rows.shape)), site.input_sizes)
        return Chain.of(store_factor(right, self.bits, site), store_factor(left * np.float32(scale), self.bits, site))


@dataclass(frozen=True)
class BlockFactored(Factored):
    blocks: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between("blocks", 1, 64)

    def cut(self, shape: tuple[int, ...], site: Site) -> tuple[list[slice], list[slice], list[np.ndarray]]:
        """Return each block's outputs, its inputs, and the root of the Hessian of those inputs."""
        count = min(self.blocks, *shape)
        outputs, inputs = ([slice(size * i // count, size * (i + 1) // count) for i in range(count)] for size in shape)
        roots = site.share((BlockFactored, count), lambda: [moment_root(site.moment[part, part]) for part in inputs])
        return outputs, inputs, roots

    def chain(self, rights: list[np.ndarray], middle: Matrix, lefts: list[np.ndarray], site: Site) -> Matrix:
        first, last = (Blocks.diagonal([store_factor(f, self.bits, site) for f in side]) for side in (rights, lefts))
        return Chain.of(first, middle, last)


@dataclass(frozen=True)
class Monarch(BlockFactored):
    """A Monarch matrix, in which every block has low-rank factors of its own."""

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        (rows, scale), (outputs, inputs, roots) = normalized(weights), self.cut(weights.shape, site)
        count = len(roots)
        rank = min(max(1, self.rank(*rows.shape) // count), min(rows.shape) // count)
        pairs = [
            [
                balanced(*truncate(rows[o, i], rows[o, i] @ root, rank), site.input_sizes[i])
                for i, root in zip(inputs, roots, strict=True)
            ]
            for o in outputs
        ]
        rights = [np.vstack([band[j][1] for band in pairs]) for j in range(count)]
        lefts = [np.hstack([left for left, _ in band]) * np.float32(scale) for band in pairs]
        transposed = np.arange(count * count * rank).reshape(count, count, rank).transpose(1, 0, 2).ravel()
        return self.chain(rights, Gather.of(transposed, len(transposed)), lefts, site)


@dataclass(frozen=True)
class Blast(BlockFactored):
    """BLAST: block (i, j) is U_i diag(s_ij) V_j^T. Alternating least squares fits it, starting from plain low rank."""

    rounds: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between("rounds", 0, 1000)

    def fit(self, weights: np.ndarray, site: Site) -> Matrix:
        (rows, scale), (outputs, inputs, roots) = normalized(weights), self.cut(weights.shape, site)
        white = np.hstack([rows[:, part] @ root for part, root in zip(inputs, roots, strict=True)])
        lefts, factors, rights = fit_blast(white, outputs, inputs, self.rank(*rows.shape), self.rounds)
        rights = [lapack.solve_upper(root.T, v).T for v, root in zip(rights, roots, strict=True)]
        width = factors.shape[1] * factors.shape[2]
        return self.chain(rights, Coupling(width, width, factors), [left * np.float32(scale) for left in lefts], site)


def fit_blast(
    matrix: np.ndarray, outputs: list[slice], inputs: list[slice], rank: int, rounds: int
) -> tuple[list[np.ndarray], np.ndarray, list[np.ndarray]]:
    """Return the U_i, s as [i][j][rank], and the V_j."""
    left, right = balanced(*truncate(matrix, matrix, rank), np.ones(1, np.float32))
    lefts, rights = [left[part] for part in outputs], [right[:, part].T for part in inputs]
    factors = np.ones((len(outputs), len(inputs), rank), np.float32)

    def refit(
        blocks: list[np.ndarray], couplings: np.ndarray, others: list[np.ndarray], grams: list[np.ndarray]
    ) -> np.ndarray:
        gram = sum(gram * np.outer(s, s) for gram, s in zip(grams, couplings, strict=True))
        target = sum(block @ other * s for block, other, s in zip(blocks, others, couplings, strict=True))
        return _solve(np.asarray(gram), np.asarray(target).T).T

    right_grams = [v.T @ v for v in rights]
    for _ in range(rounds):
        for (i, o), u in zip(enumerate(outputs), lefts, strict=True):
            gram = u.T @ u
            for j, part in enumerate(inputs):
                target = (u * (matrix[o, part] @ rights[j])).sum(axis=0)
                factors[i, j] = _solve(gram * right_grams[j], target[:, None])[:, 0]
        lefts = [
            refit([matrix[o, i] for i in inputs], s, rights, right_grams) for o, s in zip(outputs, factors, strict=True)
        ]
        left_grams = [u.T @ u for u in lefts]
        rights = [
            refit([matrix[o, i].T for o in outputs], factors[:, j], lefts, left_grams) for j, i in enumerate(inputs)
        ]
        right_grams = [v.T @ v for v in rights]
    return lefts, factors, rights


def _solve(gram: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Solve the normal equations. They get a ridge, since a Gram matrix of fewer rows than the rank is singular."""
    sizes = np.sqrt(gram.diagonal().astype(np.float64))[:, None]
    sizes[sizes == 0] = 1
    alike = gram / sizes / sizes.T + _RIDGE * len(gram) * np.eye(len(gram))
    return np.asarray(lapack.solve_positive(alike, targets / sizes) / sizes, np.float32)
