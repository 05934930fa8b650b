"""Take the measurements of a compressed model that its report gives, besides its accuracy."""

from collections.abc import Iterable
from typing import Any

from taut.graph.values import Linear
from taut.kernels.device import Device
from taut.lm.compression.memory import fits_in_memory
from taut.lm.generate.engine import Engine
from taut.lm.measure.speed import measure_speed
from taut.lm.models.former_modules import model_class
from taut.lm.models.source import Source

_SPEEDUP_TOKENS = 32


def source_bytes(source: Source) -> int:
    """Count the bytes of the weights that the text model has in its source."""
    plan, weights = source.plan, source.weights
    if source.gguf:
        return source.gguf.file_bytes
    if source.quantized_with:
        return sum(tensor.nbytes for tensor in weights.checkpoint.tensors.values())
    matrices = sum(weights.dense(linear).nbytes for linear in plan.linears().values())
    return matrices + sum(weights.tensor(name, *shape).nbytes for name, shape in plan.plain_tensors())


def token_rates(model: Source, device: Device) -> tuple[float, float]:
    """Return the rates of prefill and decode, or zeros for a model that would have to be read from the disk."""
    if not fits_in_memory(sum(matrix.nbytes for matrix in model.weights.packed.values())):
        return 0.0, 0.0
    engine, context = Engine(model.plan, model.weights, device), model.plan.context
    speed = measure_speed(engine, min(512, context), min(64, context), repetitions=2)
    return speed.prefill_tokens_per_s or 0.0, speed.decode_tokens_per_s or 0.0


def speedup(model: Source, original: Source, device: Device) -> float:
    """Compare the speed on one short input with the original's."""
    engines = (Engine(own.plan, own.weights, device) for own in (model, original))
    tokens = min(_SPEEDUP_TOKENS, model.plan.context)
    ours, theirs = (measure_speed(own, tokens, 0, repetitions=1).prefill_samples[0] for own in engines)
    original.weights.release()
    return ours / theirs


def module_fields(model: Source, towers: Iterable[Linear], cosine: float, speedup: float) -> dict[str, Any]:
    """Return the fields of a ModuleReport, which programs may expect of a type that was once packed for PyTorch."""
    packed = sum(linear.outputs * linear.inputs for linear in (*model.plan.linears().values(), *towers))
    return {"model_class": model_class(model.config), "packed_weights": packed, "cosine": cosine, "speedup": speedup}
