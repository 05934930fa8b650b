"""List the families of models that are read from GGUF files and exported to them. To add one, list its file here."""

from taut.lm.models.gguf.families import (
    deepseek,
    falcon_h1,
    gemma,
    gemma4,
    gpt,
    gpt_oss,
    granite,
    granite4,
    lfm,
    llama,
    llama4,
    mamba2,
    nemotron_h,
    olmo,
    qwen,
    qwen3_5,
)
from taut.lm.models.gguf.family import Family, PlannedModel
from taut.lm.models.gguf.metadata import Metadata

_HYBRIDS = (falcon_h1, granite4, lfm, mamba2, nemotron_h, qwen3_5)
_OTHERS = (deepseek, gemma, gemma4, gpt, gpt_oss, granite, llama, llama4, olmo, qwen)
FAMILIES: list[Family] = [family for group in (*_HYBRIDS, *_OTHERS) for family in group.FAMILIES]
ARCHITECTURES = sorted({name for family in FAMILIES for name in (family.architecture, *family.other_names)})
MODEL_TYPES = sorted({name for family in FAMILIES for name in family.model_types})


def family_of_file(architecture: str, file: Metadata) -> Family:
    named = [family for family in FAMILIES if architecture in (family.architecture, *family.other_names)]
    fitting = [family for family in named if family.fits_file and family.fits_file(file)]
    return (fitting or [family for family in named if not family.fits_file] or named)[0]


def family_of_model(model_type: str, model: PlannedModel) -> Family:
    named = [family for family in FAMILIES if model_type in family.model_types]
    fitting = [family for family in named if family.fits_model and family.fits_model(model)]
    return (fitting or [family for family in named if not family.fits_model] or named)[0]
