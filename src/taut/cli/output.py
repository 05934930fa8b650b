"""Print results to standard output."""

import json
from collections.abc import Iterable
from typing import Any

from taut.report.terminal import printable


def print_rows(rows: Iterable[tuple[str, str]]) -> None:
    for label, value in rows:
        print(f"{label:<17}{printable(value)}")


def print_json(values: dict[str, Any]) -> None:
    print(json.dumps(values, indent=2))
