"""Provide the settings that the families with experts share."""

from dataclasses import dataclass
from typing import Any

from taut.graph.plan import Experts
from taut.lm.models.gguf.family import PlannedModel, Setting, Written
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.settings import Key, Only, first_inner_size


def mixture_of(model: PlannedModel) -> Experts:
    if not model.plan.mixtures:
        raise model.refuse("no layer with experts")
    return model.plan.mixtures[0]


def expert_width(model: PlannedModel) -> int:
    return [*mixture_of(model).experts[0].linears().values()][-1].inputs


def mlp_width(model: PlannedModel) -> int:
    """Return the width of the MLP that every token passes, which may be a shared expert. Without one it is 0."""
    routed = {linear.name for step in model.plan.mixtures for linear in step.expert_linears()}
    linears = model.plan.linears().values()
    return next((each.inputs for each in linears if each.role == "down" and each.name not in routed), 0)


def expert_counts(own: str) -> list[Setting]:
    return [
        Key("expert_count", own, of=lambda model: len(mixture_of(model).experts)),
        Key("expert_used_count", "num_experts_per_tok", of=lambda model: mixture_of(model).chosen),
    ]


def has_experts(file: Metadata) -> bool:
    return file.integer("expert_count", 0, least=0) > 0


@dataclass(frozen=True)
class Mixture(Setting):
    """This setting covers experts in every layer, whose shares sum to one."""

    count: str = "num_local_experts"
    inner: str = "intermediate_size"
    # In an architecture that may also be dense, a file with experts has this model_type and this class.
    model_type: tuple[str, str] | None = None

    def read(self, file: Metadata, config: dict[str, Any]) -> None:
        if self.model_type:
            if not has_experts(file):
                return
            config.update(model_type=self.model_type[0], architectures=[self.model_type[1]])
        config[self.count] = file.integer("expert_count")
        config["num_experts_per_tok"] = file.integer("expert_used_count")
        config[self.inner] = file.integer("expert_feed_forward_length", config["intermediate_size"])

    def write(self, model: PlannedModel, file: Written) -> None:
        if not (mixtures := model.plan.mixtures) and self.model_type:
            return
        if mixtures and not mixtures[0].rule.normalized:
            raise model.refuse("experts' shares that do not sum to one")
        if len(mixtures) < model.layer_count:
            raise model.refuse("layers without experts")
        file.keys.update(
            expert_count=len(mixtures[0].experts),
            expert_used_count=mixtures[0].chosen,
            expert_feed_forward_length=first_inner_size(model),
        )


EXPERT_WIDTH = Key("expert_feed_forward_length", "moe_intermediate_size", of=expert_width)
NORMALIZED_SHARES = Only("norm_topk_prob", (True,))
