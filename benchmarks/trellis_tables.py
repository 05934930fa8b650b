"""Search for the level tables of the trellis codes, and print them as src/taut/fit/trellis_tables.py has them.

Each random start alternates Viterbi's algorithm with least squares, on normally distributed samples. The best starts go
on with more samples, and the best of those is polished by moving one entry at a time.
"""

import argparse
import itertools

import numpy as np
from scipy.stats import norm

from taut.fit.gptq import no_feedback
from taut.fit.trellis import ring_order, search_trellis
from taut.formats.grouped import MAX_GROUP
from taut.formats.trellis import TrellisGrid
from taut.kernels.cpu import choose_cpu

LLOYD_MAX = {2: 0.1175, 3: 0.03455, 4: 0.009501, 5: 0.002505, 6: 0.000644}
QUANTILES = norm.ppf((np.arange(16) + 0.5) / 16)
INPUTS = 64


class Search:
    def __init__(self, bits: int, seed: int, threads: int) -> None:
        self.bits, self.random, self.cpu = bits, np.random.default_rng(seed), choose_cpu(threads)
        self.plain_count, self.top = {5: 2, 6: 4}.get(bits, 0), 127 if bits == 6 else 63.49
        window_bits = 10 if bits < 4 else 8
        entries = np.arange(max(1, self.plain_count) << window_bits)
        # Each level is the sum of the table's entries that its row of this matrix marks.
        terms = [(entries & 15, 16), (entries >> window_bits - 4 & 15, 16), (entries >> window_bits, self.plain_count)]
        self.terms = np.hstack([index[:, None] == np.arange(count) for index, count in terms]).astype(float)

    def samples(self, count: int) -> np.ndarray:
        values = self.random.standard_normal((count // INPUTS, INPUTS), np.float32)
        return np.asarray(values / values.std())

    def rounded(self, table: np.ndarray) -> tuple[TrellisGrid, float]:
        """Return the finest grid of integers for a table, and its levels for each standard deviation."""
        spread = self.top / np.abs(self.terms @ table).max() * 1.02
        while np.abs(self.terms @ np.rint(table * spread)).max() > self.top:
            spread *= 0.995
        return TrellisGrid(self.bits, MAX_GROUP, tuple(np.rint(table * spread).astype(int).tolist())), spread

    def quantize(self, grid: TrellisGrid, spread: float, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the entry that each sample gets, and its error."""
        feedback, widths = no_feedback(INPUTS, ring_order(np.ones(INPUTS))), np.full(len(samples) // 64, self.bits)
        codes = search_trellis(samples * np.float32(spread), widths, feedback, self.cpu, {self.bits: grid})
        entries = grid.entries_of(grid.pack(codes)).ravel()
        stored = samples.reshape(-1, 16, INPUTS // 4, 4).swapaxes(1, 2).ravel()
        return entries, stored - grid.window_levels.take(entries) / spread

    def error(self, grid: TrellisGrid, spread: float, samples: np.ndarray) -> float:
        return float(np.square(self.quantize(grid, spread, samples)[1]).mean())

    def start(self) -> np.ndarray:
        sizes = self.random.uniform(0.05, 0.7), self.random.uniform(0.05, 0.7) * bool(self.plain_count)
        parts = [
            self.random.permutation(QUANTILES) * size for size in (np.sqrt(1.3 - np.square(sizes).sum()), sizes[0])
        ]
        return np.concatenate([*self.random.permutation(parts), np.linspace(-1, 1, self.plain_count) * sizes[1]])

    def train(self, table: np.ndarray, rounds: int, count: int) -> np.ndarray:
        velocity = np.zeros_like(table)
        for _ in range(rounds):
            entries, errors = self.quantize(*self.rounded(table), self.samples(count))
            counts, sums = (np.bincount(entries, weights, len(self.terms)) for weights in (None, errors))
            normal = self.terms.T @ (self.terms * counts[:, None]) + np.eye(len(table))
            velocity = 0.8 * velocity + np.linalg.solve(normal, self.terms.T @ sums)
            table = table + velocity
        return table

    def polish(self, grid: TrellisGrid, spread: float, samples: np.ndarray) -> tuple[TrellisGrid, float]:
        least = self.error(grid, spread, samples)
        for _, place, change in itertools.product(range(3), range(len(grid.table) + 1), (-1, 1)):
            table = np.array(grid.table) + change * (np.arange(len(grid.table)) == place)
            if np.abs(self.terms @ table).max() <= self.top:
                moved = spread * (1 + 0.015 * change * (place == len(table)))
                tried = TrellisGrid(self.bits, MAX_GROUP, tuple(table.tolist())), moved
                if (error := self.error(*tried, samples)) < least:
                    (grid, spread), least = tried, error
        return grid, spread

    def run(self, starts: int) -> tuple[TrellisGrid, float]:
        tables = [self.start() for _ in range(starts)]
        for rounds, count, kept in ((16, 4096, max(4, starts // 8)), (40, 8192, 4), (60, 65536, 1)):
            judged, trained = self.samples(4 * count), [self.train(table, rounds, count) for table in tables]
            tables = sorted(trained, key=lambda table: self.error(*self.rounded(table), judged))[:kept]
        return self.polish(*self.rounded(tables[0]), self.samples(1 << 18))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bits", type=int, nargs="+", choices=LLOYD_MAX)
    for name, default in {"starts": 400, "seed": 0, "threads": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    for bits in options.bits:
        search = Search(bits, options.seed, options.threads)
        grid, spread = search.run(options.starts)
        error = search.error(grid, spread, search.samples(1 << 22))
        print(
            f"{bits}: ({spread:.2f}, {error:.3g}, {grid.table}),  # {error / LLOYD_MAX[bits]:.3f} of Lloyd-Max's",
            flush=True,
        )


if __name__ == "__main__":
    main()
