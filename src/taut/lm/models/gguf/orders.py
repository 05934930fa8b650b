"""Provide the orders of rows that several families share."""

import numpy as np

from taut.lm.models.gguf.family import Order, PlannedModel


def paired(model: PlannedModel, count: int) -> np.ndarray:
    """Put the two dimensions that RoPE turns together side by side. A checkpoint has them half a head apart."""
    return np.arange(count).reshape(-1, 2, model.heads.size // 2).swapaxes(1, 2).ravel()


def section(number: int, sections: int = 2) -> Order:
    """Return the order that takes one of several equal runs of rows."""
    return lambda _, count: np.arange(count).reshape(sections, -1)[number]


def whole_blocks(columns: np.ndarray, block: int) -> np.ndarray | None:
    """Return an order of columns as one of blocks, or None if it splits any."""
    blocks = columns[::block] // block
    return blocks if np.array_equal((blocks[:, None] * block + np.arange(block)).ravel(), columns) else None
