"""The plan of a sliced model: a narrower residual stream, with a change of basis on each skip connection."""

from dataclasses import replace

from taut.errors import ModelError
from taut.lm.plan import Add, Embed, Linear, Normalize, Plan, Project, Step, Value


def stream_norms(plan: Plan) -> dict[int, Normalize]:
    """The norm that reads each buffer of the residual stream, in order."""
    stream = {step.outputs[0].buffer for step in plan.steps if isinstance(step, Embed | Add)}
    return {s.inputs[0].buffer: s for s in plan.steps if isinstance(s, Normalize) and s.inputs[0].buffer in stream}


def check_sliceable(plan: Plan, name: str) -> None:
    norms = stream_norms(plan)
    projected = {value.buffer for step in plan.steps if isinstance(step, Project) for value in step.outputs}
    sums = [step for step in plan.steps if isinstance(step, Add)]
    plain = all(step.outputs[0].buffer in norms and step.inputs[1].buffer in projected for step in sums)
    if not plain or any(norm.centered or norm.weight_offset for norm in norms.values()):
        raise ModelError(
            f"{name} cannot be sliced: that needs an RMS norm before each sublayer and none after it, as in Llama, "
            "Mistral, Qwen and Phi-3. Choose another recipe."
        )


def sliced_plan(plan: Plan, width: int) -> Plan:
    """The last norm and the head keep their full width. A tied head becomes a matrix of its own."""
    norms = stream_norms(plan)
    *narrowed, _ = norms
    buffers = {*narrowed, *(norms[buffer].outputs[0].buffer for buffer in narrowed)}
    buffers |= {
        step.inputs[1].buffer for step in plan.steps if isinstance(step, Add) and step.outputs[0].buffer in narrowed
    }
    sliced = Plan(plan.context)
    sliced.buffers = [replace(value, width=width) if value.buffer in buffers else value for value in plan.buffers]
    tables = {step.table.name for step in plan.steps if isinstance(step, Embed)}

    def resized(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(sliced.buffers[value.buffer] if value.buffer in buffers else value for value in values)

    for original in plan.steps:
        step: Step = replace(original, inputs=resized(original.inputs), outputs=resized(original.outputs))
        match step:
            case Embed():
                step = replace(step, table=replace(step.table, inputs=width))
            case Normalize() if step.inputs[0].buffer in buffers:
                # The mean is still over the original width: that moves into epsilon, and into the stored weight.
                step = replace(step, size=width, epsilon=step.epsilon * step.size / width)
            case Project():
                linears = [
                    replace(
                        linear,
                        name=linear.name + ".head" * (linear.name in tables),
                        outputs=y.width,
                        inputs=step.inputs[0].width,
                    )
                    for linear, y in zip(step.linears, step.outputs, strict=True)
                ]
                step = replace(step, linears=tuple(linears))
            case Add(inputs=(x, update), outputs=(total,)):
                skip = Linear(f"{norms[total.buffer].name}.skip", "skip", total.width, x.width)
                step = replace(step, inputs=(sliced.linear(x, skip), update))
        sliced.steps.append(step)
    return sliced
