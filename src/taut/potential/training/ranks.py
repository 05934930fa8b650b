"""The processes that torchrun starts, or just this one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from torch import Tensor, distributed

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Ranks:
    own: int = 0
    count: int = 1

    def add_up(self, values: Tensor) -> None:
        if self.count > 1:
            distributed.all_reduce(values)

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        """Only the first rank calls `make`."""
        box: list[Any] = [None if self.own else make()]
        if self.count > 1:
            distributed.broadcast_object_list(box)
        return cast(_Value, box[0])


@contextlib.contextmanager
def joined_ranks() -> Iterator[Ranks]:
    starts = "TORCHELASTIC_RUN_ID" in os.environ and not distributed.is_initialized()
    if starts:
        distributed.init_process_group("gloo")
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else Ranks()
    finally:
        if starts:
            distributed.destroy_process_group()
