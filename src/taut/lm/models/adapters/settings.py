"""Read adapter_config.json. Each of its settings is applied, is known to matter only in training, or is refused."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from taut.errors import ModelError
from taut.lm.models.config import Config
from taut.store.text import read_object

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # PEFT prefers the first.
MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload(), save that model, and give taut the result."

_APPLIED = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "modules_to_save", "trainable_token_indices", "token_indices", "init_lora_weights"),
}
# What these decide can be seen from the adapter's tensors and from the layers that they belong to.
_IMPLIED = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    *("fan_in_fan_out", "task_type", "auto_mapping", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
}
_FOR_TRAINING = {
    *("inference_mode", "lora_dropout", "peft_version", "runtime_config", "megatron_core", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config", "init_weights"),
    *("merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # Early PEFT and ms-swift write these.
}
# The other initializations, such as PiSSA, also change the base weights, and PEFT repeats that when it loads them.
_PLAIN_INITIALIZATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterSettings:
    def __init__(self, folder: Path) -> None:
        self.path = folder / ADAPTER_CONFIG
        self._config = config = Config(read_object(self.path), self.path)
        if config.values.get("peft_type") not in ("LORA", "TRAINABLE_TOKENS"):
            raise self._not_applied("peft_type")
        if config.values.get("init_lora_weights") not in _PLAIN_INITIALIZATIONS:
            raise self._not_applied("init_lora_weights")
        for key in sorted(config.values.keys() - _APPLIED - _IMPLIED - _FOR_TRAINING):
            if config.values[key]:
                raise self._not_applied(key)
        self.uses_dora = config.flag("use_dora", False)
        self._ranks, self._alphas = self._patterns("rank_pattern"), self._patterns("alpha_pattern")

    def _not_applied(self, key: str) -> ModelError:
        return ModelError(
            f"The adapter {self.path} sets {key:.80} to {self._config.values.get(key)!r:.80}, which taut does not "
            f"apply: it merges LoRA, DoRA and trainable tokens. {MERGE_WITH_PEFT}"
        )

    def _patterns(self, key: str) -> list[tuple[Callable[[str], bool], Config]]:
        """Return a test of module names for each pattern under `key`, with that pattern's value."""
        found: list[tuple[Callable[[str], bool], Config]] = []
        for pattern, value in self._config.section(key).values.items():
            # Python's own engine could take years over a bad pattern. Pydantic's runs in linear time.
            from pydantic import StringConstraints, TypeAdapter

            try:
                matching: Any = Annotated[str, StringConstraints(pattern=rf"^(.*\.)?({pattern})$")]
                found.append((TypeAdapter(matching).validator.isinstance_python, Config({key: value}, self.path)))
            except Exception:  # Its error class belongs to another package.
                raise self._config.refuse(key, "regular expressions without look-around or back-references") from None
        return found

    def base(self) -> tuple[str, str | None]:
        """Return the name of the model that the adapter was trained on, and that model's revision."""
        name, revision = (self._config.values.get(key) for key in ("base_model_name_or_path", "revision"))
        if not isinstance(name, str) or not name:
            raise self._config.refuse("base_model_name_or_path", "the folder or Hub name of the adapter's base model")
        return name, None if revision is None else str(revision)

    def rank(self, module: str) -> int:
        own = next((value for matches, value in self._ranks if matches(module)), None)
        return own.integer("rank_pattern") if own else self._config.integer("r", 8)

    def scale(self, module: str) -> float:
        own, rank = next((value for matches, value in self._alphas if matches(module)), None), self.rank(module)
        config, key = (own, "alpha_pattern") if own else (self._config, "lora_alpha")
        alpha = config.number(key, 8, above=-1e30)
        return alpha / (math.sqrt(rank) if self._config.flag("use_rslora", False) else rank)

    def saves_copy_of(self, module: str) -> bool:
        """Return whether the module was trained as a copy. Modules that were tied to it then keep their weights."""
        names = self._config.values.get("modules_to_save") or []
        if not isinstance(names, list):
            raise self._config.refuse("modules_to_save", "a list of names")
        return any(module.endswith(str(name)) for name in names)

    def token_indices(self, module: str) -> list[int]:
        key = "token_indices" if self._config.has("token_indices") else "trainable_token_indices"
        if not isinstance(self._config.values.get(key), dict):
            return self._config.integers(key)
        by_module = self._config.section(key)
        return next((by_module.integers(name) for name in by_module.values if module.endswith(name)), [])
