"""Read `.dp`, `.yaml` and `.pt2` files, which all hold the same tree of options and arrays."""

import json
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from taut.errors import ModelError
from taut.potential.deepmd.checkpoint import MAX_BYTES, read_member
from taut.potential.deepmd.options import LAYERS, assemble, read_architecture
from taut.potential.model import Model
from taut.store.text import read_text

_MAX_DEPTH, _MAX_NODES = 64, 20_000_000
_DESCRIPTOR_PARTS = (
    "type_embedding",
    "radial_basis",
    "radial_embedding",
    "radial_mode_head",
    "pair_film",
    "readout",
    "charge_spin_embedding",
    "compress",
)


def read_hdf5(path: Path) -> Model:
    import h5py

    with h5py.File(path, "r") as file:
        room = MAX_BYTES

        def read_dataset(name: Any) -> np.ndarray:
            nonlocal room
            # Links and external storage would read other files, and filters would load plugins.
            name = name.removeprefix("/")
            if "/" in name or not isinstance(file.get(name, getlink=True), h5py.HardLink):
                raise ValueError(f"its array {name:.80} is missing, or is a link")
            dataset = file[name]
            settings = dataset.id.get_create_plist()
            filters = {settings.get_filter(index)[0] for index in range(settings.get_nfilters())}
            if dataset.external or dataset.is_virtual or not filters <= {1, 2, 3} or dataset.dtype.kind not in "fiu":
                raise ValueError(f"its array {name:.80} is not plain numbers stored in the file")
            if (room := room - dataset.nbytes) < 0:
                raise ValueError(f"its arrays take more than {MAX_BYTES:,} bytes")
            return np.asarray(dataset[()], dataset.dtype.newbyteorder("="))

        return _from_tree(json.loads(file.attrs["json"]), read_dataset)


def read_yaml(path: Path) -> Model:
    import yaml

    text = read_text(path, ModelError)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    # Counts nodes as aliases would multiply them, and stops nesting before the loader's recursion can overflow.
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    nodes = 0
    for event in yaml.parse(text, loader):
        nodes += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = nodes - start
        if len(open_nodes) > _MAX_DEPTH or nodes > _MAX_NODES:
            raise ValueError(f"it has more than {_MAX_DEPTH} levels or {_MAX_NODES:,} values")
    return _from_tree(yaml.load(text, loader), _read_inline)


def read_export(path: Path) -> Model:
    """Read only the model's description from a `.pt2` file. The compiled code beside it is never opened."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith("extra/model.json")]
        if not names:
            raise ValueError("the archive has no model/extra/model.json")
        return _from_tree(json.loads(read_member(archive, names[0])), _read_inline)


def _read_inline(entry: Any) -> np.ndarray:
    if entry["dtype"] not in ("float16", "float32", "float64", "int32", "int64"):
        raise ValueError(f"it has an array of {entry['dtype']!r:.40}")
    with np.errstate(over="ignore"):
        return np.array(entry["value"], entry["dtype"])


def _variables(node: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it has more than {_MAX_DEPTH} levels")
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        if key == "@variables":
            yield from ((f"{path}{name}", entry) for name, entry in child.items() if entry is not None)
        elif key != "compress":
            yield from _variables(child, f"{path}{key}.", depth + 1)


def _from_tree(tree: Any, read_array: Callable[[Any], np.ndarray]) -> Model:
    model = tree["model"]
    architecture = read_architecture(model, "fitting", _DESCRIPTOR_PARTS)
    tensors = {}
    for path, entry in _variables(model):
        name = re.sub(r"(\d+)\.matrix$", r"layers.\1.w", path).replace("fitting.nets.networks.0.layers.", LAYERS)
        tensors[re.sub(r"^fitting\.", "fitting_net.", name)] = read_array(entry)
    return assemble(architecture, tensors)
