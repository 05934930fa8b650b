"""Communicate among the ranks that torchrun starts. Without torchrun, there is one rank."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from torch import Tensor, distributed

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1

    def all_reduce(self, values: Tensor) -> None:
        if self.world_size > 1:
            distributed.all_reduce(values)

    def broadcast(self, make: Callable[[], _Value]) -> _Value:
        """Call `make` on the first rank only, and return its result on every rank."""
        box: list[Any] = [None if self.rank else make()]
        if self.world_size > 1:
            distributed.broadcast_object_list(box)
        return cast(_Value, box[0])


@contextlib.contextmanager
def process_group() -> Iterator[Ranks]:
    starts = "TORCHELASTIC_RUN_ID" in os.environ and not distributed.is_initialized()
    if starts:
        distributed.init_process_group("gloo")
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else Ranks()
    finally:
        if starts:
            distributed.destroy_process_group()
