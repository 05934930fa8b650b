"""What is said about a potential: on the terminal, as JSON and on its card."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from taut.potential.source import Potential
from taut.store.folder import folder_bytes

Rows = list[tuple[str, str]]


@dataclass(frozen=True)
class Report:
    """The compressed model in float32 against its source, untabulated, in float64. Units are eV and Å."""

    source: str
    energy_error_max: float  # For each atom.
    force_error_max: float
    force_error_rms: float
    largest_force: float
    atom_steps_per_s: float  # On one thread.
    speed_up: float


def stored_report(potential: Potential) -> Report | None:
    about, fields = potential.about or {}, dataclasses.fields(Report)
    sound = all(isinstance(about.get(field.name), str if field.type is str else int | float) for field in fields)
    return Report(**{field.name: about[field.name] for field in fields}) if sound else None


def description(potential: Potential) -> dict[str, Any]:
    model, path, report = potential.model, potential.path, stored_report(potential)
    return dataclasses.asdict(model.architecture) | {
        "variant": model.architecture.variant,
        "parameters": model.parameters,
        "bytes": folder_bytes(path) if path.is_dir() else path.stat().st_size,
        "table_spacing": potential.table.spacing,
        "unfitted_elements": model.unfitted_elements,
        "report": report and dataclasses.asdict(report),
    }


def model_rows(potential: Potential) -> Rows:
    model, table, sizes = potential.model, potential.table, potential.model.architecture
    name = f"DPA4C {sizes.variant.capitalize()}" if sizes.variant else "DPA4C"
    rows = [
        ("Model", f"{name}, {model.parameters:,} parameters"),
        ("Elements", "all, from H to Og" if len(sizes.elements) == 118 else " ".join(sizes.elements)),
        ("Cutoff", f"{sizes.cutoff:g} Å"),
        (
            "Descriptor",
            f"{sizes.channels} channels, degree {sizes.degree}, {sizes.modes} radial modes, {sizes.basis_size} "
            f"{sizes.basis.capitalize()} functions",
        ),
        ("Network", f"{'-'.join(map(str, sizes.hidden))}, {sizes.activation}"),
        ("Table", f"{table.intervals} quintic intervals of {table.spacing:.3g} Å, {table.knots.nbytes / 1e3:.0f} kB"),
    ]
    if sizes.charge_state:
        default = (
            "by default charge {} and multiplicity {}".format(*sizes.default_state)
            if sizes.default_state
            else "with no default"
        )
        rows.append(("Charge state", f"yes, {default}"))
    if model.unfitted_elements:
        rows.append(("Not fitted", f"{' '.join(model.unfitted_elements)} (no reference energy; probably untrained)"))
    return rows


def report_rows(report: Report) -> Rows:
    forces = f"RMS {report.force_error_rms:.1e}, at most {report.force_error_max:.1e} eV/Å"
    return [
        ("Source", report.source),
        ("Energy error", f"at most {report.energy_error_max:.1e} eV/atom, against the untabulated model in float64"),
        ("Force error", f"{forces}, among forces up to {report.largest_force:.3g}"),
        ("Speed", f"{report.atom_steps_per_s:,.0f} atom-steps/s on one thread"),
        ("Speed-up", f"{report.speed_up:.0f} x the untabulated model in NumPy and float64"),
    ]


def model_card(potential: Potential, report: Report) -> str:
    named = dataclasses.replace(report, source="`" + re.sub(r"[^\w .+-]", "_", report.source) + "`")
    table = "\n".join(f"| {label} | {value} |" for label, value in model_rows(potential) + report_rows(named))
    return f"""---
library_name: taut
tags: [interatomic-potential, dpa4c]
---
# A compressed DPA4C potential

| | |
|---|---|
{table}

The errors are those of compression alone, on disordered solids and on pairs from 0.7 Å to the cutoff. They say
nothing of how close the model is to DFT: `taut potential test` measures that on your data.

```python
from taut.potential import Calculator

atoms.calc = Calculator("this folder")
```

These weights are the source's, and stay under its licence. DPA4C is by Li, Xue, Zhang, Zhang and Wang,
arXiv:2608.19041.
"""
