import copy
import json

import numpy as np
import pytest
import safetensors
from packed import KINDS, random_grouped
from steps import product

from taut.errors import ModelError
from taut.formats.grouped import GroupedMatrix
from taut.formats.stored import MATRICES_KEY, SHARED_KEY, describe_matrices, read_matrices
from taut.kernels.cpu import choose_cpu
from taut.store.tensor_file import TensorFile, file_bytes, write_tensors


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("stored") / "all.safetensors"
    matrices = {kind: make(random, 20, 40) for kind, make in KINDS.items()}
    matrices["rotated"] = random_grouped(random, 20, 40, 4, block=32)
    write_tensors(path, *describe_matrices(matrices))
    return path, matrices


def test_every_layout_comes_back_from_a_valid_safetensors_file(stored):
    path, matrices = stored
    assert path.stat().st_size == file_bytes(*describe_matrices(matrices))
    assert len(safetensors.deserialize(path.read_bytes())) == len(TensorFile(path).tensors)
    found = read_matrices(TensorFile(path))
    for name, matrix in matrices.items():
        assert (type(found[name]), found[name].nbytes) == (type(matrix), matrix.nbytes)
        assert np.array_equal(found[name].decode(), matrix.decode())


def places(value, path=()):
    yield path
    children = value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    for key, child in children:
        yield from places(child, (*path, key))


@pytest.mark.parametrize("key", [MATRICES_KEY, SHARED_KEY])
def test_a_changed_description_is_refused_or_runs(stored, key):
    """Check that it causes no other error, and no crash."""
    file, refused = TensorFile(stored[0]), 0
    whole, descriptions = json.loads(file.metadata[key]), json.loads(file.metadata[MATRICES_KEY])
    for *parents, last in list(places(whole))[1:]:
        top = [*parents, last][0]
        users = {name: d for name, d in descriptions.items() if f'"{top}"' in json.dumps(d)}
        for bad in (None, -1, 0, 16, 2**70, 0.5, "x", [], {"layout": "chain"}):
            changed = holder = copy.deepcopy({top: whole[top]} if key == MATRICES_KEY else whole)
            for parent in parents:
                holder = holder[parent]
            holder[last] = bad
            file.metadata |= {MATRICES_KEY: json.dumps(users), key: json.dumps(changed)}
            try:
                for matrix in read_matrices(file).values():
                    product(choose_cpu(), matrix).native(np.ones((2, matrix.inputs), np.float32))
            except ModelError:
                refused += 1
    assert refused > 500


def test_an_unknown_layout_asks_for_an_upgrade_and_endless_nesting_is_refused(stored):
    file, nested = TensorFile(stored[0]), {}
    for _ in range(200):
        nested = {"layout": "chain", "outputs": 1, "inputs": 1, "parts": [nested]}
    for description, complaint in [({"layout": "future"}, "Upgrade taut"), (nested, "malformed")]:
        file.metadata[MATRICES_KEY] = json.dumps({"w": description})
        with pytest.raises(ModelError, match=complaint):
            read_matrices(file)


def test_two_classes_cannot_have_one_layout():
    with pytest.raises(TypeError, match="GroupedMatrix already has the layout"):

        class Other(GroupedMatrix, layout="grouped-16x32"):
            pass
