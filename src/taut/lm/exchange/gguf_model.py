"""Write a plan as GGUF metadata. llama.cpp's architectures are fixed code, so refuse what that code cannot do."""

import math
import warnings

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType

from taut.errors import OutputError, TautWarning
from taut.graph.plan import Experts
from taut.graph.steps import Activate, Add, Angles, Attend, Embed, Normalize, Project, Rope
from taut.lm.models.source import Source

ARCHITECTURES = {
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "gpt2": MODEL_ARCH.GPT2,
    "gpt_neox": MODEL_ARCH.GPTNEOX,
    "granite": MODEL_ARCH.GRANITE,
    "granitemoe": MODEL_ARCH.GRANITE_MOE,
    "llama": MODEL_ARCH.LLAMA,
    "ministral": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "mixtral": MODEL_ARCH.LLAMA,
    "phi3": MODEL_ARCH.PHI3,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
}
_GRANITES = (MODEL_ARCH.GRANITE, MODEL_ARCH.GRANITE_MOE)
# In these, RoPE pairs neighbouring dimensions, and takes a factor for each frequency.
LLAMAS = (MODEL_ARCH.LLAMA, *_GRANITES)
_GELU_USERS = (MODEL_ARCH.GEMMA3, MODEL_ARCH.GPT2, MODEL_ARCH.GPTNEOX)
_GEMMA_27B_LAYERS = 62


class Description:
    def __init__(self, source: Source) -> None:
        self.source, self.plan = source, source.plan
        self.plan.require_steps("The GGUF export", Embed, Angles, Normalize, Project, Activate, Add, Attend, Experts)
        self.architecture = ARCHITECTURES[source.config.values["model_type"]]
        self.layers = [step for step in self.plan.steps if isinstance(step, Attend)]
        self.heads = self.layers[0].heads
        self._ropes = {step.outputs[0]: step.rope for step in self.plan.steps if isinstance(step, Angles)}
        self.rotary = max((value.width for value in self._ropes), default=0)
        self._embed = next(step for step in self.plan.steps if isinstance(step, Embed))

    def refuse(self, feature: str) -> OutputError:
        return OutputError(
            f"Cannot export {self.source.name} to GGUF: it has {feature}, which llama.cpp does not do for this "
            "architecture. Run it with taut, or export it with --to hf."
        )

    @property
    def fixed_scale(self) -> float:
        """Return the scale that llama.cpp gives attention scores where it takes none from the file."""
        is_27b = self.architecture == MODEL_ARCH.GEMMA3 and len(self.layers) == _GEMMA_27B_LAYERS
        return float((self._embed.table.inputs // self.heads.queries if is_27b else self.heads.size) ** -0.5)

    def write(self, writer: GGUFWriter) -> dict[str, np.ndarray]:
        """Write the metadata, and return the tensors that belong with it."""
        plan, norms = self.plan, [step for step in self.plan.steps if isinstance(step, Normalize)]
        inner = next(linear.inputs for linear in plan.linears().values() if linear.role == "down")
        writer.add_block_count(len(self.layers))
        writer.add_context_length(plan.context)
        writer.add_vocab_size(plan.vocabulary)
        writer.add_embedding_length(self._embed.table.inputs)
        writer.add_feed_forward_length(inner)
        writer.add_head_count(self.heads.queries)
        writer.add_head_count_kv(self.heads.kv)
        writer.add_key_length(self.heads.size)
        writer.add_value_length(self.heads.size)
        (writer.add_layer_norm_eps if norms[0].centered else writer.add_layer_norm_rms_eps)(norms[0].epsilon)
        self._write_functions(writer)
        self._write_windows(writer)
        if self.architecture in _GRANITES:
            writer.add_embedding_scale(self._embed.factor)
            writer.add_attention_scale(self.layers[0].scale)
            writer.add_residual_scale(next(step.factor for step in plan.steps if isinstance(step, Add)))
            writer.add_logit_scale(1 / norms[-1].factor)
        elif self.architecture != MODEL_ARCH.GEMMA3 and not all(
            math.isclose(step.scale, self.fixed_scale) for step in self.layers
        ):
            raise self.refuse("its own scale for attention scores")
        if self.architecture == MODEL_ARCH.GPTNEOX:
            writer.add_parallel_residual(self.source.config.flag("use_parallel_residual", True))
        if mixtures := plan.mixtures:
            if len(mixtures) < len(self.layers) or not mixtures[0].normalized:
                raise self.refuse(
                    "layers without experts" if mixtures[0].normalized else "experts' shares that do not sum to one"
                )
            writer.add_expert_count(len(mixtures[0].experts))
            writer.add_expert_used_count(mixtures[0].chosen)
            writer.add_expert_feed_forward_length(inner)
        elif self.architecture == MODEL_ARCH.QWEN3MOE:
            raise self.refuse("layers without experts")
        return self._write_ropes(writer) if self._ropes else {}

    def _write_functions(self, writer: GGUFWriter) -> None:
        """Check the activations, and write any softcap. llama.cpp uses the tanh form of GELU for the exact one too."""
        for step in self.plan.all_steps():
            if isinstance(step, Activate) and step.function == "tanh":
                writer.add_final_logit_softcapping(step.limit)
            elif isinstance(step, Activate) and not step.function.startswith(
                "gelu" if self.architecture in _GELU_USERS else "silu"
            ):
                raise self.refuse(f"the activation {step.function}")

    def _write_windows(self, writer: GGUFWriter) -> None:
        slides = [bool(step.window) for step in self.layers]
        window = max(step.window or 0 for step in self.layers)
        if self.architecture == MODEL_ARCH.GEMMA3 and window:
            writer.add_sliding_window(window)
            if slides != [(number + 1) % 6 > 0 for number in range(len(slides))]:
                writer.add_sliding_window_pattern(slides)
        elif 0 < window < self.plan.context:
            problem = f"{self.source.name} attends to the last {window:,} tokens, and llama.cpp attends to them all."
            warnings.warn(f"{problem} Keep its context within that window.", TautWarning, stacklevel=3)

    def _write_ropes(self, writer: GGUFWriter) -> dict[str, np.ndarray]:
        by_window = {bool(step.window): self._ropes[step.inputs[3]] for step in self.layers}
        rope = by_window.get(False) or by_window[True]
        if self.architecture == MODEL_ARCH.GEMMA3 and (local := by_window.get(True)):
            if not np.allclose(_frequency_divisors(local, local.frequencies), 1):
                raise self.refuse("scaled rotations in its windowed layers")
            writer.add_rope_freq_base_swa(local.base)
        if self.rotary < self.heads.size and self.architecture not in (MODEL_ARCH.PHI3, MODEL_ARCH.GPTNEOX):
            raise self.refuse("heads that rotate only in part")
        writer.add_rope_dimension_count(self.rotary)
        writer.add_rope_freq_base(rope.base)
        divisors, factor, tensors = _frequency_divisors(rope, rope.frequencies), rope.factor, {}
        if rope.long_frequencies and rope.long_after and self.architecture in (MODEL_ARCH.PHI3, *LLAMAS):
            writer.add_rope_scaling_type(RopeScalingType.LONGROPE)
            writer.add_rope_scaling_orig_ctx_len(rope.long_after)
            tensors = {
                "rope_factors_long.weight": _frequency_divisors(rope, rope.long_frequencies),
                "rope_factors_short.weight": divisors,
            }
        elif rope.yarn:
            writer.add_rope_scaling_type(RopeScalingType.YARN)
            writer.add_rope_scaling_factor(rope.yarn[0])
            writer.add_rope_scaling_orig_ctx_len(rope.yarn[1])
            factor /= 1 + 0.1 * math.log(rope.yarn[0])  # llama.cpp applies this factor itself.
        elif np.allclose(divisors, divisors[0]) and not rope.long_frequencies:
            if not np.allclose(divisors, 1):
                writer.add_rope_scaling_type(RopeScalingType.LINEAR)
                writer.add_rope_scaling_factor(float(divisors[0]))
        elif self.architecture in LLAMAS:
            tensors = {"rope_freqs.weight": divisors}
        else:
            raise self.refuse("a factor for each rotary frequency")
        if not math.isclose(factor, 1):
            if self.architecture == MODEL_ARCH.GEMMA3:
                raise self.refuse("a factor on its rotations")
            writer.add_rope_scaling_attn_factors(factor)
        return tensors


def _frequency_divisors(rope: Rope, frequencies: tuple[float, ...]) -> np.ndarray:
    return np.asarray(rope.base ** -(np.arange(len(frequencies)) / len(frequencies)) / frequencies, np.float32)
