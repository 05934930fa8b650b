"""Find a multi-token prediction head in a GGUF file, where it is one more block after the model's own."""

import copy
import re
from dataclasses import dataclass, replace

from taut.lm.models.architectures.draft_heads import EMBEDDING_NORM, HIDDEN_NORM, JOINING, plan_head
from taut.lm.models.gguf.family import Family, PlannedModel, Tensor
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.tensors import FileContents, FileTensors

_NAMES = {
    EMBEDDING_NORM: "nextn.enorm",
    HIDDEN_NORM: "nextn.hnorm",
    JOINING: "nextn.eh_proj",
    "model.norm": "nextn.shared_head_norm",
    "model.norm_f": "nextn.shared_head_norm",
    "model.layers.1.norm": "post_attention_norm",  # Both layers of Nemotron's head lie in one block.
}
_TABLE_COPIES = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")


@dataclass(frozen=True)
class _HeadFamily(Family):
    block: str = ""

    def find(self, name: str) -> list[Tensor]:
        if own := _NAMES.get(name.removesuffix(".weight")):
            return [Tensor(f"{self.block}{own}.weight")]
        return [replace(each, name=re.sub(r"^blk\.\d+\.", self.block, each.name)) for each in super().find(name)]


def head_tensors(file: Metadata, family: Family, model: PlannedModel) -> FileTensors | None:
    """Return the checked tensors of the file's first head, if it has one."""
    block, own = f"blk.{file.layer_count()}.", copy.copy(file)
    own.tensors = {n: t for n, t in file.tensors.items() if n.startswith(block) and not n.endswith(_TABLE_COPIES)}
    if not any(name.startswith(f"{block}nextn.") for name in own.tensors):
        return None
    family = _HeadFamily(**vars(family), block=block)
    plan = plan_head(model.config, FileContents(own, family))
    return FileTensors(own, family, PlannedModel(model.name, model.config, plan))
