"""Plan a SliceGPT model: a narrower residual stream, with a change of basis on each skip connection."""

from dataclasses import replace

from taut.errors import ModelError
from taut.graph.attention import Angles, Attend
from taut.graph.plan import Plan
from taut.graph.steps import Activate, Add, Embed, Normalize, Project, Step
from taut.graph.values import Linear, Value


class ResidualStream:
    """The residual stream of a plan. Each buffer of it that a norm reads has its own basis, named by that buffer."""

    def __init__(self, plan: Plan) -> None:
        sums = {step.outputs[0].buffer for step in plan.steps if isinstance(step, Embed | Add)}
        self.norms = [step for step in plan.steps if isinstance(step, Normalize) and step.inputs[0].buffer in sums]
        # Holds the first norm that reads each basis, in the order of the plan.
        self.first_norms: dict[int, Normalize] = {}
        for norm in self.norms:
            self.first_norms.setdefault(norm.inputs[0].buffer, norm)
        self.last = self.norms[-1].inputs[0].buffer
        # Gives the basis of each buffer: of a norm's input and output, and of whatever is added into that input.
        self.basis_of = {
            value.buffer: norm.inputs[0].buffer for norm in self.norms for value in norm.inputs + norm.outputs
        }
        for step in reversed(plan.steps):
            if isinstance(step, Add):
                for value in step.inputs:
                    self.basis_of.setdefault(value.buffer, self.basis_of[step.outputs[0].buffer])

    def is_narrowed(self, value: Value) -> bool:
        """Return whether slicing narrows this value. The last norm and the head keep their full width."""
        return self.basis_of.get(value.buffer, self.last) != self.last

    def skip_name(self, step: Add) -> str | None:
        """Return the name of the matrix that takes the sum's left side to the sum's basis, if one is needed."""
        basis = self.basis_of[step.outputs[0].buffer]
        return None if self.basis_of[step.inputs[0].buffer] == basis else f"{self.first_norms[basis].name}.skip"


def check_sliceable(plan: Plan, name: str) -> None:
    if plan.mixtures:
        raise ModelError(f"{name} is a mixture of experts, which taut does not slice. Choose another recipe.")
    plan.require_steps("Slicing", Embed, Angles, Normalize, Project, Activate, Add, Attend)
    normalized = {step.outputs[0].buffer for step in plan.steps if isinstance(step, Normalize)}
    if any(value.buffer in normalized for step in plan.steps if isinstance(step, Add) for value in step.inputs):
        raise ModelError(
            f"{name} cannot be sliced: it has a norm after each sublayer, whose weights cannot be folded into a "
            "matrix. Choose another recipe."
        )


def sliced_plan(plan: Plan, width: int) -> Plan:
    """Return the plan with its residual stream narrowed to `width`.

    A narrowed norm becomes a bare RMS norm, and its bias moves to the matrices that read it. A tied head is untied.
    """
    stream, sliced = ResidualStream(plan), Plan(plan.context)
    sliced.buffers = [replace(value, width=width) if stream.is_narrowed(value) else value for value in plan.buffers]
    tables = {step.table.name for step in plan.steps if isinstance(step, Embed)}
    shifted = {norm.outputs[0].buffer for norm in stream.norms if norm.centered and stream.is_narrowed(norm.inputs[0])}

    def resized(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(sliced.buffers[value.buffer] if stream.is_narrowed(value) else value for value in values)

    for original in plan.steps:
        step: Step = replace(original, inputs=resized(original.inputs), outputs=resized(original.outputs))
        match step:
            case Embed():
                step = replace(step, table=replace(step.table, inputs=width))
            case Normalize(inputs=(x,)) if stream.is_narrowed(x):
                # The mean is still over the original width: that moves into epsilon, and into the stored weight.
                step = replace(step, size=width, epsilon=step.epsilon * step.size / width, centered=False)
            case Project(inputs=(x,)):
                linears = [
                    Linear(
                        w.name + ".head" * (w.name in tables), w.role, y.width, x.width, w.bias or x.buffer in shifted
                    )
                    for w, y in zip(step.linears, step.outputs, strict=True)
                ]
                step = replace(step, linears=tuple(linears))
            case Add(inputs=(x, update), outputs=(total,)) if name := stream.skip_name(step):
                step = replace(step, inputs=(sliced.linear(x, Linear(name, "skip", total.width, x.width)), update))
        sliced.steps.append(step)
    return sliced
