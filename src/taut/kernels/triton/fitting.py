"""Run the jobs of fitting: second moments, transforms, and rounding with error feedback.

Twins: taut.fit.reference.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from taut.kernels.program import Record
from taut.kernels.triton.inputs import transform
from taut.kernels.triton.launcher import Launcher, download

_MOMENT_ROWS = 8192
_TILE_NUMBERS = 2048


@triton.jit(do_not_specialize=["lanes", "choices", "count", "level_count"])
def gptq_pass_kernel(
    weights: tl.tensor,
    carried: tl.tensor,
    mixing: tl.tensor,
    importance: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    losses: tl.tensor,
    codes: tl.tensor,
    lanes: int,
    choices: int,
    count: int,
    level_count: int,
    LANES: tl.constexpr,
    GROUP: tl.constexpr,
    LEVELS: tl.constexpr,
):
    """Round column by column, and pass each error on. A lane is one row's group at one choice of scale."""
    numbers = tl.program_id(0) * LANES + tl.arange(0, LANES)
    own, visits, steps = tl.minimum(numbers, lanes - 1).to(tl.int64), tl.arange(0, GROUP), tl.arange(0, LEVELS)
    starts = own // choices * count
    pushed = tl.load(carried + starts[:, None] + visits[None, :], (visits < count)[None, :], 0.0)
    table = tl.load(levels + tl.minimum(steps, level_count - 1))[None, :]
    values = tl.load(scales + own)[:, None] * table - tl.load(offsets + own)[:, None]
    loss = tl.zeros((LANES,), tl.float32)
    for visit in range(count):
        weight = tl.load(weights + starts + visit)
        target = weight + tl.sum(tl.where(visits[None, :] == visit, pushed, 0.0), 1)
        code = tl.argmin(tl.abs(target[:, None] - values), 1)
        value = tl.sum(tl.where(steps[None, :] == code[:, None], values, 0.0), 1)
        loss += tl.load(importance + visit) * (target - value) * (target - value)
        pushed += (weight - value)[:, None] * tl.load(mixing + visit * count + visits, visits < count, 0.0)[None, :]
        if codes is not None:
            tl.store(codes + starts + visit, code.to(tl.uint8), numbers < lanes)
    tl.store(losses + own, loss, numbers < lanes)


def _gptq_pass(launcher: Launcher, group: dict[str, Tensor], choices: Tensor, codes: Tensor | None = None) -> Tensor:
    """Return the loss of each choice. `choices` are [scale, offset][output][choice]."""
    losses, count, level_count = launcher.empty(*choices.shape[1:]), len(group["mixing"]), len(group["levels"])
    width, levels = triton.next_power_of_2(count), triton.next_power_of_2(level_count)
    lanes = min(64, _TILE_NUMBERS // max(width, levels))
    launcher.launch(
        gptq_pass_kernel,
        (triton.cdiv(losses.numel(), lanes),),
        **group,
        scales=choices[0].contiguous(),
        offsets=choices[1].contiguous(),
        losses=losses,
        codes=codes,
        lanes=losses.numel(),
        choices=losses.shape[1],
        count=count,
        level_count=level_count,
        LANES=lanes,
        GROUP=width,
        LEVELS=levels,
    )
    return losses


def _choices(targets: Tensor, job: Record, given: dict[str, Tensor], group: int) -> Tensor:
    lows, highs = targets.amin(1, keepdim=True).clamp(max=0), targets.amax(1, keepdim=True).clamp(min=0)
    factors, most = given["factors"], job.numbers["most_steps"]

    def in_steps(values: Tensor, name: str, least: float) -> Tensor:
        step = given[name][:, group, None]
        return (values / torch.where(step == 0, torch.inf, step)).clamp(least, most).round() * step

    if "offset_steps" in given:
        offsets = in_steps(-lows * factors[:, 0], "offset_steps", 0)
        return torch.stack(
            [in_steps((highs * factors[:, 1] + offsets) / given["levels"][-1], "scale_steps", 0), offsets]
        )
    scales = torch.where(-lows > highs, lows, highs) * factors
    if "scale_steps" in given:
        scales = in_steps(scales, "scale_steps", -most)
    elif job.numbers["plain"]:
        scales = scales.abs().bfloat16().clamp(max=65280).half().float()
    else:
        scales = scales.clamp(-65504, 65504).half().float()
    return torch.stack([scales, torch.zeros_like(scales)])


def round_matrix(launcher: Launcher, job: Record) -> None:
    given = {name: launcher.upload(array) for name, array in job.arrays.items()}
    order, feedback = given["order"].long(), given.get("feedback")
    weights, groups = given["weights"][:, order], job.arrays["order"] // int(job.numbers["group"])
    carried, codes = torch.zeros_like(weights), launcher.empty(*weights.shape, dtype=torch.uint8)
    found, start = launcher.empty(2, *job.results["scales"].shape), 0
    while start < len(groups):
        number = int(groups[start])
        count = int((groups == number).sum())
        own = slice(start, start + count)
        start += count
        mixing = weights.new_zeros(count, count) if feedback is None else feedback[own, own].T.triu(1)
        group = {"weights": weights[:, own], "carried": carried[:, own], "mixing": mixing, "levels": given["levels"]}
        group = {name: part.contiguous() for name, part in group.items()} | {"importance": given["importance"][own]}
        # This is where the columns would be pushed if none of them were rounded.
        pushes = torch.linalg.solve_triangular(mixing, group["carried"], upper=True, left=False, unitriangular=True)
        choices = _choices(group["weights"] + pushes, job, given, number)
        best = choices.take_along_dim(_gptq_pass(launcher, group, choices).argmin(1)[None, :, None], 2)
        chosen = launcher.empty(len(weights), count, dtype=torch.uint8)
        _gptq_pass(launcher, group, best, chosen)
        found[:, :, number], codes[:, order[own]] = best[..., 0], chosen
        if feedback is not None:
            errors = group["weights"] - (best[0] * given["levels"][chosen.long()] - best[1])
            carried[:, start:].addmm_(errors, feedback[start:, own].T)
    for name, result in zip(("codes", "scales", "offsets"), (codes, *found), strict=True):
        download(result, job.results[name])


def second_moment(launcher: Launcher, job: Record) -> None:
    """Add to the second moment in fp32, whereas the CPU first rounds the rows to int8."""
    values, moment = job.arrays["values"], launcher.upload(job.results["moment"])
    for start in range(0, len(values), _MOMENT_ROWS):
        rows, factors = (launcher.upload(job.arrays[name][start:][:_MOMENT_ROWS]) for name in ("values", "factors"))
        rows = torch.where(factors[:, None] == 0, 0, rows * factors[:, None])
        moment.addmm_(rows.T, rows)
    download(moment, job.results["moment"])


def transform_rows(launcher: Launcher, job: Record) -> None:
    rows, channel_scales = (launcher.upload(job.arrays[name]) for name in ("values", "channel_scales"))
    download(transform(launcher, rows, channel_scales, int(job.numbers["block"])), job.results["transformed"])


JOBS = {"rounding": round_matrix, "moment": second_moment, "transform": transform_rows}
