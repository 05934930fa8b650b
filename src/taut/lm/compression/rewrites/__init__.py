"""Apply a recipe's rewrite to a language model. The changed weights are held in memory."""

from typing import assert_never

from taut.graph.plan import Plan
from taut.kernels.device import Device
from taut.lm.compression.rewrites.balancing import balance_channels
from taut.lm.compression.rewrites.slicing import plan_after_slicing, slice_stream
from taut.lm.compression.rewrites.sorting import check_sortable, sort_channels
from taut.lm.models.source import Source
from taut.recipes.rewrites import Balance, Rewrite, Slice, SortChannels
from taut.report.progress import Advance


def plan_after(rewrite: Rewrite | None, source: Source) -> Plan:
    """Return the plan that the rewritten model will have. Raise an error if this model cannot be rewritten."""
    match rewrite:
        case None | Balance():
            return source.plan
        case Slice():
            return plan_after_slicing(rewrite, source)
        case SortChannels():
            check_sortable(source)
            return source.plan
    assert_never(rewrite)


def apply_rewrite(rewrite: Rewrite, source: Source, texts: list[list[int]], device: Device, advance: Advance) -> Source:
    match rewrite:
        case Balance(balance=0):
            return source
        case Balance():
            return balance_channels(rewrite, source, texts, device, advance)
        case Slice():
            return slice_stream(rewrite, source, texts, device, advance)
        case SortChannels():
            return sort_channels(source, texts, device, advance)
    assert_never(rewrite)
