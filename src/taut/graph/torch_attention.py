"""Run attention in plain PyTorch, on one whole sequence. This is the slow twin of the kernels for 16-bit pages."""

import numpy as np
import torch

from taut.graph.attention import Attend
from taut.graph.weights import Weights


def attend(step: Attend, inputs: list[torch.Tensor], weights: Weights) -> torch.Tensor:
    heads, tokens = step.heads, len(inputs[0])
    sizes = (heads.size, heads.size, heads.value_size)
    queries, keys, values = (
        x.unfold(1, size, step.head_stride).transpose(0, 1) for x, size in zip(inputs, sizes, strict=False)
    )
    if step.angles:
        queries, keys = rotate(queries, inputs[-1]), rotate(keys, inputs[-1])
    keys, values = as_cached_keys(keys)[:, None], as_cached_values(values)[:, None]
    if heads.latent:
        queries = torch.cat([queries, inputs[3].unflatten(1, (heads.queries, -1)).transpose(0, 1)], dim=-1)
        keys = torch.cat([keys, values], dim=-1)
    if step.query_growth:
        queries = queries * torch.tensor(step.query_growth.factors(np.arange(tokens)))[:, None]
    scores = queries.unflatten(0, (heads.kv, -1)) @ keys.mT * step.scale
    if step.cap:
        scores = step.cap * torch.tanh(scores / step.cap)
    scores = scores.masked_fill(~torch.tensor(step.visibility(tokens)), -torch.inf)
    if step.sinks:
        sinks = torch.tensor(weights.vector(step.sinks, heads.queries)).view(heads.kv, -1, 1, 1)
        scores = torch.cat([scores, sinks.expand(-1, -1, tokens, 1)], dim=-1)
    mixed: torch.Tensor = scores.softmax(dim=-1)[..., :tokens] @ values
    return mixed.permute(2, 0, 1, 3).flatten(1)


def rotate(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    cosine, sine = angles.chunk(2, dim=1)
    half = cosine.shape[1]
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], dim=-1)


def as_cached_keys(heads: torch.Tensor) -> torch.Tensor:
    largest, top_code = heads.abs().amax(dim=-1, keepdim=True).clamp(min=2**-40), torch.tensor(32767.0)
    return torch.round(heads * (top_code / largest)) * (largest / top_code)


def as_cached_values(heads: torch.Tensor) -> torch.Tensor:
    exponent = torch.frexp(heads.abs().amax(dim=-1, keepdim=True)).exponent - 1
    scale = torch.exp2(exponent.clamp(-24, 126).float())
    return (heads / scale).half().float() * scale
