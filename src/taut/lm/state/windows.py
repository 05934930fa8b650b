"""Work out which pages the layers with a sliding window, or with chunked attention, still need."""

import numpy as np

from taut.kernels.device import PAGE_SLOTS
from taut.lm.state.layout import Layout

SPARE_TOKENS = 16  # A window's pages are kept this much longer, so that draft tokens can be taken back.


class Windows:
    """This describes the windows of all page tables. Each keeps at least `least_tokens`, whatever its layer reads."""

    def __init__(self, layout: Layout, least_tokens: int = 0) -> None:
        self._layout, self._least_tokens = layout, least_tokens
        self._layers = [layer for layer in layout.layers if layer.step.is_local]
        # Many layers have one window, so its start is computed for only one of them.
        kinds = {(layer.step.window, layer.step.chunk): layer.step for layer in self._layers}
        self._steps, self._kinds = [*kinds.values()], np.zeros(layout.tables, np.intp)  # The kind 0 keeps every page.
        for layer in self._layers:
            self._kinds[layer.tables] = 1 + [*kinds].index((layer.step.window, layer.step.chunk))

    def __bool__(self) -> bool:
        return bool(self._layers)

    def oldest_rewind(self, length: int) -> int:
        """Return the length that a sequence of this length must still be able to go back to."""
        oldest = max(0, length - SPARE_TOKENS)
        return oldest - oldest % PAGE_SLOTS if self._layout.packs else oldest

    def first_pages(self, length: int) -> np.ndarray:
        """Return the first page that each table needs in order to go on from this length."""
        firsts = [int(step.first_visible(np.array(length))) for step in self._steps]
        return np.minimum([0, *firsts], max(0, length - self._least_tokens))[self._kinds] // PAGE_SLOTS

    def bytes_for(self, length: int, batch_rows: int = 1) -> int:
        """Return the most that the pages take on the way to this length, apart from a batch's open copies."""
        layout = self._layout
        spans = [max(min(filter(None, (s.window, s.chunk))) - 1, self._least_tokens) for s in self._steps]
        behind = [-(-(span + (PAGE_SLOTS if layout.packs else SPARE_TOKENS)) // PAGE_SLOTS) for span in spans]
        whole, written = -(-length // PAGE_SLOTS), 1 + -(-(batch_rows - 1) // PAGE_SLOTS)
        pages = np.minimum([whole, *(count + written for count in behind)], whole)[self._kinds]
        packed = np.maximum(pages - 2, 0) * layout.packs
        return int(layout.page_bytes[:, 0] @ (pages - packed) + layout.page_bytes[:, 1] @ packed)
