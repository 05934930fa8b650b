"""Walks a plan from input to logits, fitting each matrix to the inputs that the compressed model will give it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from taut.errors import ModelError
from taut.fit.method import Method, Site
from taut.formats.stored import describe_matrices, read_matrices
from taut.kernels.cpu import Cpu
from taut.lm.compression.activations import Activations
from taut.lm.plan import Embed, Linear, Project
from taut.lm.source import Source
from taut.lm.weights import Weights
from taut.store.checkpoint import Checkpoint
from taut.store.staging import staged_file
from taut.store.tensor_file import TensorFile, write_tensors


def fit_model(
    source: Source,
    methods: Mapping[str, Method],
    texts: list[list[int]],
    folder: Path,
    cpu: Cpu,
    advance: Callable[[float], None],
) -> Weights:
    """Each step's matrices go to a file in `folder` and are mapped from there. "
    "A file that is there is not made again."""
    plan, original = source.plan, source.weights
    fitted = Weights(Checkpoint(original.checkpoint.entry, original.checkpoint.tensors, [*original.checkpoint.files]))
    looked_up = {step.table.name for step in plan.steps if isinstance(step, Embed)}
    # A tied embedding waits for its turn as the head, and is read uncompressed until then.
    turns: list[tuple[int, Sequence[Linear], Project | None]] = [
        (0, [table], None) for table in plan.linears().values() if table.role in ("embedding", "position")
    ]
    turns += [(index, step.linears, step) for index, step in enumerate(plan.steps) if isinstance(step, Project)]
    work = [_work(linears, sum(map(len, texts)) if step else 0) for _, linears, step in turns]
    activations = Activations(plan, texts, cpu)

    def fit(path: Path, index: int, linears: Sequence[Linear], step: Project | None) -> None:
        inputs = None
        if step and texts and any(methods[linear.name].needs_inputs for linear in linears):
            activations.advance(index, fitted)
            inputs = activations[step.inputs[0]]
        readers = {linear.name: original.dense(linear) for linear in linears}
        site = Site(
            linears[0].name, [*readers.values()], inputs, cpu, linears[0].name in looked_up, linears[0].sections
        )
        matrices = {name: methods[name].fit(weights, site) for name, weights in readers.items()}
        with staged_file(path) as staging:
            write_tensors(staging, *describe_matrices(matrices))

    def keep(path: Path) -> bool:
        with contextlib.suppress(ModelError):
            file = TensorFile(path)
            fitted.packed |= read_matrices(file)
            fitted.checkpoint.files.append(file)
            return True
        return False

    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}.safetensors" for number in range(len(turns))]
    done = next((number for number, path in enumerate(paths) if not keep(path)), len(paths))
    advance(sum(work[:done]) / sum(work))
    for number in range(done, len(turns)):
        fit(paths[number], *turns[number])
        if not keep(paths[number]):
            read_matrices(TensorFile(paths[number]))  # Raises, with the reason.
        fitted.checkpoint.release()
        advance(sum(work[: number + 1]) / sum(work))
    return fitted


def _work(linears: Sequence[Linear], tokens: int) -> float:
    """Roughly the time that a step takes, in fp32 multiply-adds."""
    inputs, outputs = linears[0].inputs, sum(linear.outputs for linear in linears)
    forward = 0 if linears[0].role == "head" else outputs * tokens / 4
    return inputs * (2000 * outputs + (inputs * (tokens + outputs + inputs / 3) / 2 + forward if tokens else 0))
