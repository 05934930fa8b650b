"""Train the built-in `starter` model, and write its card."""

import argparse
import shutil
from pathlib import Path

from taut.kernels.cpu import choose_cpu
from taut.potential import train
from taut.potential.measure.scoring import Scores, score
from taut.potential.runtime.evaluator import Evaluator
from taut.potential.source import STARTER, open_potential
from taut.store.folder import CARD

SETS = {"Cu": "mlearn_Cu", "Ni": "mlearn_Ni", "Li": "mlearn_Li", "Si": "mlearn_Si", "Nb-Mo-Ta-W": "nbmotaw"}
LICENCES = ("LICENSE.mlearn.txt", "LICENSE.snap.txt")
CARD_TEXT = """# starter

A small DPA4C Nano for trying taut out. `benchmarks/train_starter.py` trains it, from nothing but the data below.

## Limits

**It is not a universal potential.** It knows pure Cu, Ni, Li, Si, Nb, Mo, Ta and W, and cold bcc alloys of the last
four. Its alloy frames are binaries near their ideal lattice, so it is wrong for hot alloys, as the last row below
shows. It has seen no other mixture, such as Cu with Ni, and no molecule or isolated atom. taut warns once when a run
meets a pair or a distance that the training data lacks.

## Errors

RMSE on the authors' test splits, which had no part in training or in choosing anything. A few of the strained test
cells of Cu, Ni, Li and Si are the same by symmetry as a training frame. `report.html` is about the validation split.

| set | frames | energy, meV/atom | forces, meV/Å |
|---|---|---|---|
{rows}

## Credit

The DFT data is by the Materials Virtual Lab, under the BSD 3-Clause licence; both notices are in this folder.

- Cu, Ni, Li and Si: github.com/materialsvirtuallab/mlearn. Y. Zuo, C. Chen, X. Li, Z. Deng, Y. Chen, J. Behler,
  G. Csányi, A. V. Shapeev, A. P. Thompson, M. A. Wood and S. P. Ong, J. Phys. Chem. A 124, 731 (2020).
- Nb-Mo-Ta-W: github.com/materialsvirtuallab/snap. X. Li, C. Chen, H. Zheng and S. P. Ong, "Unravelling Complex
  Strengthening Mechanisms in the NbMoTaW Multi-Principal Element Alloy with Machine Learning Potentials" (2019).

DPA4C is by Li, Xue, Zhang, Zhang and Wang, arXiv:2608.19041.
"""


def write_card(folder: Path, data: Path) -> None:
    potential, rows = open_potential(folder), []
    evaluator = Evaluator(potential.model, potential.table, choose_cpu(), skin=0, warns=False)
    groups = {title: score(evaluator, data / f"{name}_test.extxyz.gz").scored for title, name in SETS.items()}
    alloys = groups.pop("Nb-Mo-Ta-W")
    groups["Nb, Mo, Ta, W and their binaries"] = [frame for frame in alloys if len(set(frame.numbers)) <= 2]
    groups["their alloys of more elements"] = [frame for frame in alloys if len(set(frame.numbers)) > 2]
    for title, frames in groups.items():
        energy, forces = (Scores.of(frames).comparisons[kind].errors()["rmse"] * 1e3 for kind in ("energy", "forces"))
        rows.append(f"| {title} | {len(frames)} | {energy:.1f} | {forces:,.0f} |")
    (folder / CARD).write_text(CARD_TEXT.format(rows="\n".join(rows)), encoding="utf-8")
    for name in LICENCES:
        shutil.copyfile(data / name, folder / name)
    print(*rows, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds NAME_train.extxyz.gz and NAME_test.extxyz.gz, and the licences")
    parser.add_argument("--output", type=Path, default=STARTER)
    options = parser.parse_args()
    files = [options.data / f"{name}_train.extxyz.gz" for name in SETS.values()]
    train(files, options.output, steps=80_000, batch=300, validation=0.03, force=True, note=print)
    write_card(options.output, options.data)


if __name__ == "__main__":
    main()
