"""Make tiny GGUF files, and edit them through the gguf package, which shares no code with taut's reader."""

import warnings

import gguf
import numpy as np
import tiny

import taut
from taut.lm.exchange.export import export_model

SMALL = {"hidden_size": 128, "intermediate_size": 96, "max_position_embeddings": 512}


def exported(source, file):
    """Write a model's folder as a GGUF file of floats."""
    folder = file.with_suffix(".lossless")
    taut.compress(source, folder, recipe="lossless", threads=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*attends to the last")
        export_model(folder, file, lambda _: None, "gguf")
    return file


def tiny_file(folder, model_type="llama", **settings):
    """Return a tiny model's folder, and its GGUF file."""
    source = tiny.save(tiny.build(model_type, **SMALL | settings), folder / "original")
    return source, exported(source, folder / "model.gguf")


def contents(file):
    """Return a file's keys, and its tensors as float32."""
    reader = gguf.GGUFReader(file)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return keys, {tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in reader.tensors}


def write(file, keys, tensors, kind_of=lambda name: "F32", **options):
    """Write a file. `kind_of` names the type of each matrix."""
    writer = gguf.GGUFWriter(file, keys["general.architecture"], **options)
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[kind_of(name) if values.ndim > 1 and name.endswith("weight") else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def edited(file, new, keys=None, tensors=None, **options):
    """Write a copy with some keys and tensors replaced. None removes one."""
    own_keys, own_tensors = contents(file)
    kept = {name: values for name, values in (own_tensors | (tensors or {})).items() if values is not None}
    return write(new, own_keys | (keys or {}), kept, **options)
