"""Walk a plan from input to logits, fitting each matrix to the inputs that the compressed model will give it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taut.errors import TautWarning
from taut.fit.method import Method, Site
from taut.formats.matrix import Matrix
from taut.formats.stored import read_matrices
from taut.graph.plan import Experts
from taut.graph.routing import route
from taut.graph.steps import Embed, Project, Step, UnknownStepError
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.compression.activations import Activations
from taut.lm.models.source import Source
from taut.recipes.saved_matrices import find_matrices, save_matrices
from taut.store.checkpoint import Checkpoint
from taut.store.tensor_file import TensorFile

_LEAST_TOKENS_A_CHANNEL = 2  # With fewer, error feedback fits the noise of an expert's Hessian.


def fit_model(
    source: Source,
    methods: Mapping[str, Method],
    texts: list[list[int]],
    folder: Path,
    device: Device,
    advance: Callable[[float], None],
) -> Weights:
    """Fit the matrices. Each step's are saved in `folder` and mapped from there, and saved steps are skipped."""
    plan, original = source.plan, source.weights
    for step in plan.all_steps():
        if step.matrices and not isinstance(step, Embed | Project):
            raise UnknownStepError(step, "Fitting")
    fitted = Weights(Checkpoint(original.checkpoint.entry, original.checkpoint.tensors, [*original.checkpoint.files]))
    fitter = _Fitter(original, fitted, methods, {s.table.name for s in plan.steps if isinstance(s, Embed)}, device)
    # A tied embedding waits for its turn as the head, and is read uncompressed until then.
    stages: list[tuple[int, Sequence[Linear], Project | Experts | None]] = [
        (0, [table], None) for table in plan.linears().values() if table.role in ("embedding", "position")
    ]
    stages += [(at, _linears(step), step) for at, step in enumerate(plan.steps) if isinstance(step, Project | Experts)]
    work = [_work(step or Project((), (), tuple(own)), sum(map(len, texts)) if step else 0) for _, own, step in stages]
    activations = Activations(plan, texts, device)

    def fit(path: Path, index: int, linears: Sequence[Linear], step: Project | Experts | None) -> None:
        inputs = None
        if step and texts and any(methods[linear.name].needs_inputs for linear in linears):
            activations.advance(index, fitted)
            inputs = activations[step.inputs[0]]
        matrices = fitter.experts(step, inputs) if isinstance(step, Experts) else fitter.projections(linears, inputs)
        save_matrices(path, matrices)

    def keep(path: Path) -> bool:
        if not (found := find_matrices(path)):
            return False
        file, matrices = found
        fitted.packed |= matrices
        fitted.checkpoint.files.append(file)
        return True

    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}.safetensors" for number in range(len(stages))]
    done = next((number for number, path in enumerate(paths) if not keep(path)), len(paths))
    advance(sum(work[:done]) / sum(work))
    for number in range(done, len(stages)):
        fit(paths[number], *stages[number])
        if not keep(paths[number]):
            read_matrices(TensorFile(paths[number]))  # This raises an error that gives the reason.
        fitted.checkpoint.release()
        advance(sum(work[: number + 1]) / sum(work))
    if fitter.unreached:
        warnings.warn(
            f"The calibration text never reached {fitter.unreached:,} of the experts, so they were fitted to their "
            "weights alone. More varied text may help.",
            TautWarning,
            stacklevel=2,
        )
    return fitted


@dataclass
class _Fitter:
    original: Weights
    fitted: Weights
    methods: Mapping[str, Method]
    looked_up: set[str]
    device: Device
    unreached: int = 0

    def projections(self, linears: Sequence[Linear], inputs: np.ndarray | None) -> dict[str, Matrix]:
        """Fit the matrices that share one input. Those that are already quantized are kept."""
        matrices = {w.name: self.original.packed[w.name] for w in linears if w.name in self.original.packed}
        readers, first = {w.name: self.original.dense(w) for w in linears if w.name not in matrices}, linears[0]
        site = Site(first.name, [*readers.values()], inputs, self.device, first.name in self.looked_up, first.sections)
        return matrices | {name: self.methods[name].fit(weights, site) for name, weights in readers.items()}

    def experts(self, step: Experts, inputs: np.ndarray | None) -> dict[str, Matrix]:
        """Fit each expert. A token is weighted by the expert's share of its output, since that scales the error."""
        routing = None if inputs is None else route(step, self.original, inputs)
        matrices: dict[str, Matrix] = {}
        for number, expert in enumerate(step.experts):
            activations, shares = None, np.empty(0)
            if routing and inputs is not None:
                least = _LEAST_TOKENS_A_CHANNEL * max(linear.inputs for linear in expert.linears().values())
                rows = routing.tokens_for(number, least)
                shares = routing.shares[rows, number, None]
                activations = Activations.of_rows(expert, inputs[rows], self.device) if len(rows) else None
                self.unreached += not len(rows)
            for index, own in enumerate(expert.steps):
                if isinstance(own, Project):
                    if activations:
                        activations.advance(index, Weights(self.fitted.checkpoint, matrices))
                    matrices |= self.projections(
                        own.linears, activations[own.inputs[0]] * shares if activations else None
                    )
        return matrices


def _linears(step: Project | Experts) -> Sequence[Linear]:
    return step.linears if isinstance(step, Project) else [w for e in step.experts for w in e.linears().values()]


def _work(step: Step, tokens: float) -> float:
    """Estimate the time that fitting a step takes, in fp32 multiply-adds."""
    if isinstance(step, Experts):
        return sum(_work(own, tokens * step.chosen / len(step.experts)) for e in step.experts for own in e.steps)
    if not isinstance(step, Project):
        return 0
    inputs, outputs = step.linears[0].inputs, sum(linear.outputs for linear in step.linears)
    forward = 0 if step.linears[0].role == "head" else outputs * tokens / 4
    return inputs * (2000 * outputs + (inputs * (tokens + outputs + inputs / 3) / 2 + forward if tokens else 0))
