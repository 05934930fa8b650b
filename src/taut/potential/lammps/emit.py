"""What the pair style runs on its first rank: emit MODEL CHARGE MULTIPLICITY ELEMENT...

It prints "+" and the operator's records, or "-" and an error. An empty charge or multiplicity is the model's default.
"""

import os
import sys
import warnings
from pathlib import Path

from taut.errors import InputError, TautError
from taut.kernels.program import serialize
from taut.potential.charge_state import choose_state
from taut.potential.evaluator import check_elements
from taut.potential.operator import OperatorBuilder
from taut.potential.source import open_potential


def _number(name: str, word: str) -> int | None:
    try:
        return int(word) if word else None
    except ValueError:
        raise InputError(f"The {name} is {word!r}; give a whole number.") from None


def emit(name: str, charge: str, multiplicity: str, *symbols: str) -> bytes:
    shelved = (Path(folder, name) for folder in os.environ.get("LAMMPS_POTENTIALS", "").split(os.pathsep) if folder)
    potential = open_potential(next((path for path in [Path(name), *shelved] if os.path.exists(path)), name))  # noqa: PTH110
    state = choose_state(potential.model.architecture, _number("charge", charge), _number("multiplicity", multiplicity))
    check_elements(potential.model, list(symbols), ["An element in pair_coeff"] * len(symbols))
    return b"".join(map(serialize, OperatorBuilder(potential.model, potential.table).records(symbols, state)))


def main() -> None:
    with warnings.catch_warnings(record=True) as caught:
        try:
            answer = b"+" + emit(*sys.argv[1:])
        except TautError as error:
            answer = b"-" + "".join(letter if letter.isprintable() else "?" for letter in str(error)).encode()
    for warning in caught:
        print(f"WARNING: Pair style taut: {warning.message}", file=sys.stderr)
    sys.stdout.buffer.write(answer)


if __name__ == "__main__":
    main()
