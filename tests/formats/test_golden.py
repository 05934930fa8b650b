"""Folders written by earlier releases open in this one. Never regenerate them; add one for each new version."""

from pathlib import Path

import numpy as np
import pytest
import xxhash

import taut
from taut.formats.grouped import unpack_codes
from taut.lm.source import open_source
from taut.store.folder import FORMAT_VERSION

GOLDEN = Path(__file__).parents[1] / "golden"
CODES = {1: "5403924589f7552c"}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_model_opens_whole(version):
    folder, expected = GOLDEN / f"folder-v{version}", np.load(GOLDEN / f"folder-v{version}.logits.npy")
    packed = open_source(folder).weights.packed
    assert {matrix.grid.bits for matrix in packed.values()} == set(range(2, 9))
    codes = b"".join(unpack_codes(packed[name].codes).tobytes() for name in sorted(packed))
    assert xxhash.xxh3_64_hexdigest(codes) == CODES[version]
    model = taut.load(folder)
    assert model.has_chat_template
    # The stored logits are transformers' on the decoded weights, so the gap is the rounding of inputs to int8.
    found = model.logits(model.encode("A golden file."))
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
