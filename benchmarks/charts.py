"""Draw the README's charts from the tables of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
OURS, THEIRS = "#0072b2", "#8c8c8c"


def cells(heading: str, start: str) -> list[str]:
    """Return the cells of the one table row that begins with `start`, in the section that begins with `heading`."""
    sections = re.split(r"(?m)^#+ ", (DOCS / "benchmarks.md").read_text(encoding="utf-8"))
    (section,) = (text for text in sections if text.startswith(heading))
    (row,) = (line for line in section.splitlines() if line.startswith(f"| {start}"))
    return [cell.strip() for cell in row.split("|")[1:-1]]


def number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def bars(axes: plt.Axes, title: str, pairs: dict[str, list[str]], peer: str) -> None:
    for offset, side, name, colour in [(-0.2, 0, "taut", OURS), (0.2, 1, peer, THEIRS)]:
        values = [number(pair[side]) for pair in pairs.values()]
        drawn = axes.barh([at + offset for at in range(len(pairs))], values, 0.38, color=colour, label=name)
        axes.bar_label(drawn, [pair[side].split()[0] for pair in pairs.values()], padding=3)
    axes.set(title=title, yticks=range(len(pairs)), yticklabels=list(pairs), xticks=[], ylim=(len(pairs) - 0.4, -0.6))
    axes.margins(x=0.2)
    axes.spines["bottom"].set_visible(False)


def main(folder: Path = DOCS) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "taut", "axes.titlesize": 10, "legend.frameon": False}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    figure, (quality, speed) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    kinds = "IQ2_M", "Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q6_K"
    rows = [cells("Budgets and lossless", f"{kind} |") for kind in kinds]
    for column, name, colour in [(4, "taut --size", OURS), (1, "llama.cpp", THEIRS)]:
        points = [(number(row[column]) / 1e6, number(row[column + 1])) for row in rows]
        quality.semilogy(*zip(*points, strict=True), "o-", color=colour, label=name)
    quality.set(title="SmolLM2-1.7B: loss at each size, lower is better", xlabel="MB", ylabel="KL divergence")
    quality.legend()
    tests = {test: cells("Speed", f"1.7B `t4` {test} on")[1:4:2] for test in ("prefill", "decode")}
    bars(speed, "Tokens a second at 4 bits, on two cores", tests, "llama.cpp")
    speed.legend(loc="lower right")
    figure.savefig(folder / "llama-cpp.svg", metadata={"Date": None, "Creator": None})

    figure, axes = plt.subplots(figsize=(6, 2), layout="constrained")
    crystals = {name: cells("Compared with other", f"{name}, against MEAM")[1:3] for name in ("copper", "diamond")}
    bars(axes, "DPA4C Nano in LAMMPS: thousands of atom-steps a second, on one core", crystals, "MEAM")
    axes.legend(loc="lower right")
    figure.savefig(folder / "meam.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
