"""Walk a plan from input to logits, fitting each matrix to the inputs that the compressed model will give it."""

import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from taut.errors import TautWarning
from taut.fit.method import Method, Site
from taut.fit.rotated import Rotated
from taut.fit.trellis import Trellis
from taut.formats.matrix import Matrix
from taut.formats.stored import read_matrices
from taut.graph.attention import ProjectHeads
from taut.graph.plan import Experts, Plan
from taut.graph.routing import Routing, route
from taut.graph.steps import Embed, Project, Step, UnknownStepError
from taut.graph.values import Linear
from taut.graph.weights import Weights
from taut.kernels.device import Device
from taut.lm.compression.activations import Activations
from taut.lm.compression.drift import Drift
from taut.lm.compression.experts_at_once import map_experts
from taut.lm.compression.importance import Importances
from taut.lm.models.source import Source
from taut.recipes.saved_matrices import find_matrices, save_matrices
from taut.store.tensor_file import TensorFile
from taut.system.memory import page_out_array

_Fitted = Project | ProjectHeads | Experts  # The matrices of such a step are fitted to its inputs.
_LEAST_TOKENS_A_CHANNEL = 2  # With fewer, error feedback fits the noise of an expert's Hessian.


def fit_model(
    source: Source,
    methods: Mapping[str, Method],
    texts: list[list[int]],
    folder: Path,
    device: Device,
    advance: Callable[[float], None],
    importances: Importances | None = None,
    *,
    follows_original: bool = False,
) -> Weights:
    """Fit the matrices. Each step's are saved in `folder` and mapped from there, and saved steps are skipped.

    A matrix without a method must be quantized already, and is kept. With `follows_original`, the original runs
    beside the compressed model, and the matrices aim at its activations.
    """
    plan, original = source.plan, source.weights
    for step in plan.all_steps():
        if step.matrices and not isinstance(step, Embed | Project | ProjectHeads):
            raise UnknownStepError(step, "Fitting")
    packed: dict[str, Matrix] = {}
    # A tied embedding may be quantized already, and is then read as it is until its turn.
    tables = {step.table.name for step in plan.steps if isinstance(step, Embed)}
    tied = [name for name, linear in plan.linears().items() if name in tables and linear.role == "head"]
    waiting = {name: original.packed[name] for name in tied if name in original.packed}
    fitted = Weights(replace(original.checkpoint, files=[*original.checkpoint.files]), ChainMap(packed, waiting))
    fitter, stages = _Fitter(original, fitted, methods, importances or Importances(), tables, device), _stages(plan)
    work = [_work(step or Project((), (), tuple(own)), sum(map(len, texts)) if step else 0) for _, own, step in stages]
    activations, originals = Activations(plan, texts, device), Activations(plan, texts, device)

    def fit(path: Path, index: int, linears: Sequence[Linear], step: _Fitted | None) -> None:
        inputs = []
        if step and texts and any(methods[w.name].needs_inputs for w in linears if w.name in methods):
            activations.advance(index, fitted)
            inputs = [activations[value] for value in step.inputs]
        if isinstance(step, Experts):
            matrices = fitter.experts(step, inputs)
        elif isinstance(step, ProjectHeads):
            matrices = fitter.heads(step, inputs[0] if inputs else None)
        else:
            drift = None
            # A head's rows are left alone, since they may also be the embedding.
            if follows_original and inputs and linears[0].role != "head" and fitter.only_rounds(linears):
                originals.advance(index, original)
                drift = Drift(plan, index, originals, activations)
            matrices = fitter.projections(linears, inputs[0] if inputs else None, device, drift)
        save_matrices(path, matrices)

    def keep(path: Path) -> bool:
        if not (found := find_matrices(path)):
            return False
        file, matrices = found
        packed.update(matrices)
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
        fitted.release()
        original.release()
        advance(sum(work[: number + 1]) / sum(work))
    if fitter.unreached:
        warnings.warn(
            f"The calibration text never reached {fitter.unreached:,} of the experts, so they were fitted to their "
            "weights alone. More varied text may help.",
            TautWarning,
            stacklevel=2,
        )
    return Weights(fitted.checkpoint, packed)


def fitting_order(plan: Plan) -> list[str]:
    """Return the names of the matrices in the order in which they are fitted, and written."""
    return [linear.name for _, linears, _ in _stages(plan) for linear in linears]


def _stages(plan: Plan) -> list[tuple[int, Sequence[Linear], _Fitted | None]]:
    """List the matrices that are fitted together, with the index of their step and the step itself."""
    # A tied embedding waits for its turn as the head, and is read uncompressed until then.
    stages: list[tuple[int, Sequence[Linear], _Fitted | None]] = [
        (0, [table], None) for table in plan.linears().values() if table.role in ("embedding", "position")
    ]
    return stages + [(at, _linears(s), s) for at, s in enumerate(plan.steps) if isinstance(s, _Fitted)]


@dataclass
class _Fitter:
    original: Weights
    fitted: Weights
    methods: Mapping[str, Method]
    importances: Importances
    looked_up: set[str]
    device: Device
    unreached: int = 0

    def _is_kept(self, name: str) -> bool:
        return name not in self.methods or (name in self.original.packed and self.methods[name].is_exact)

    def only_rounds(self, linears: Sequence[Linear]) -> bool:
        fitted = (w for w in linears if not self._is_kept(w.name))
        return all(self.methods[w.name].for_inputs(w.inputs).only_rounds for w in fitted)

    def projections(
        self, linears: Sequence[Linear], inputs: np.ndarray | None, device: Device, drift: Drift | None = None
    ) -> dict[str, Matrix]:
        """Fit the matrices that share one input."""
        readers, first = {w.name: self.original.dense(w) for w in linears if not self._is_kept(w.name)}, linears[0]
        looked_up, importances = first.name in self.looked_up, [self.importances.rows.get(name) for name in readers]
        factors = self.importances.token_factors.get(first.name) if self.only_rounds(linears) else None
        if inputs is not None and factors is not None:
            inputs = inputs * factors[:, None]
        site = Site(first.name, [*readers.values()], inputs, device, looked_up, first.sections, importances)
        if drift:
            site.readers = drift.corrected(site, factors)
        targets = dict(zip(readers, site.readers, strict=True))
        matrices = {
            w.name: self.methods[w.name].fit(targets[w.name], site) if w.name in readers else self.original.matrix(w)
            for w in linears
        }
        for weights in readers.values():
            page_out_array(weights)
        return matrices

    def heads(self, step: ProjectHeads, inputs: np.ndarray | None) -> dict[str, Matrix]:
        """Fit each head's matrix to that head's own inputs."""
        matrices: dict[str, Matrix] = {}
        for linear, read, _ in step.heads():
            matrices |= self.projections([linear], None if inputs is None else inputs[:, read], self.device)
        return matrices

    def experts(self, step: Experts, inputs: Sequence[np.ndarray]) -> dict[str, Matrix]:
        routing = route(step, self.original, inputs[-1]) if inputs else None
        self.unreached += int((~routing.chosen.any(axis=0)).sum()) if routing else 0
        fit = partial(self._expert, step, routing, inputs[0] if inputs else np.empty(0))
        # The other methods spend their time in BLAS, which has threads of its own.
        if all(isinstance(self.methods.get(linear.name), Rotated | Trellis) for linear in _linears(step)):
            fitted = map_experts(fit, step, self.device)
        else:
            fitted = [fit(number, self.device) for number in range(len(step.experts))]
        return {name: matrix for matrices in fitted for name, matrix in matrices.items()}

    def _expert(
        self, step: Experts, routing: Routing | None, inputs: np.ndarray, number: int, device: Device
    ) -> dict[str, Matrix]:
        """Fit one expert. A token is weighted by the expert's share of its output, since that scales the error."""
        expert, activations, shares = step.experts[number], None, np.empty(0)
        if routing:
            least = _LEAST_TOKENS_A_CHANNEL * max(linear.inputs for linear in expert.linears().values())
            rows = routing.tokens_for(number, least)
            fed, shares = routing.feed(step, number, rows, inputs)
            activations = Activations.of_rows(expert, fed, device) if len(rows) else None
        matrices: dict[str, Matrix] = {}
        for index, own in enumerate(expert.steps):
            if isinstance(own, Project):
                if activations:
                    activations.advance(index, Weights(self.fitted.checkpoint, matrices))
                weighted = activations[own.inputs[0]] * shares if activations else None
                matrices |= self.projections(own.linears, weighted, device)
        return matrices


def _linears(step: _Fitted) -> Sequence[Linear]:
    return step.expert_linears() if isinstance(step, Experts) else step.linears


def _work(step: Step, tokens: float) -> float:
    """Estimate the time that fitting a step takes, in fp32 multiply-adds."""
    if isinstance(step, Experts):
        return sum(_work(own, tokens * step.chosen / len(step.experts)) for e in step.experts for own in e.steps)
    if isinstance(step, ProjectHeads):
        return len(step.linears) * _work(Project((), (), step.linears[:1]), tokens)
    if not isinstance(step, Project):
        return 0
    inputs, outputs = step.linears[0].inputs, sum(linear.outputs for linear in step.linears)
    forward = 0 if step.linears[0].role == "head" else outputs * tokens / 4
    return inputs * (2000 * outputs + (inputs * (tokens + outputs + inputs / 3) / 2 + forward if tokens else 0))
