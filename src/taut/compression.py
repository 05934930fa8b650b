"""taut.compress: a language model goes to the engine's compressor, and any other to the one for PyTorch layers."""

import os
from collections.abc import Sequence

from taut.errors import InputError, OutputError
from taut.extras import require_extra
from taut.kernels.choice import choose_device
from taut.lm.compression.budget import read_budget
from taut.lm.compression.compress import compress_language_model, read_cache_methods
from taut.lm.compression.compressor import Compressor
from taut.lm.models.architectures import UnsupportedModelError
from taut.lm.models.source import open_source
from taut.recipes.file import find_recipe
from taut.report.progress import Progress
from taut.report.reports import ModuleReport, Report
from taut.store.hub import as_path, with_revision
from taut.store.staging import check_destination


def compress(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    recipe: str | os.PathLike[str] | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    max_kl: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    kv: str | Sequence[str] | None = None,
    force: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
) -> Report | ModuleReport:
    """Compresses `model`, a folder or a name on the Hugging Face Hub, into the folder `output`.

    `revision` is a branch, a tag or a commit on the Hub, which may also be given as "NAME@REVISION". A PEFT adapter
    is merged into its base model.

    Give at most one of: `recipe`, a name or a TOML file; `size` for the whole folder, in bytes or like "92MB"; `bits`
    for each weight; and `max_kl`. `calibration` is text, a data set or a folder of them; without it the model writes
    its own. `kv` prepares the cache methods that need calibration: "palu", "kvtc", or a list of both.
    `force` replaces a taut model in `output`. `progress` is called with a stage's name and the share of that
    stage that is done. The same call resumes one that was killed or interrupted. `device`, "cpu" or "cuda", runs
    the calibration and the fitting.

    A transformers model that the engine does not run gets packed layers instead, and a ModuleReport. Its
    `calibration` may also be a folder of images or of WAV files.
    """
    model = with_revision(model, revision)
    wishes = {"recipe": recipe, "size": size, "bits": bits, "max_kl": max_kl}
    if len(given := [name for name, wish in wishes.items() if wish is not None]) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} are given, and each decides the formats. Give only one.")
    budget, named = read_budget(size, bits, max_kl), None if recipe is None else find_recipe(recipe)
    methods, progress = read_cache_methods(kv), progress or (lambda stage, share: None)
    chosen, destination = choose_device(device, threads), as_path("The output", output)
    if os.path.realpath(destination) == os.path.realpath(as_path("The model", model)):
        raise OutputError(f"The output {destination} is the model's own folder. Choose another one.")
    check_destination(destination, force=force)
    data = None if calibration is None else as_path("The calibration file", calibration)
    if data and not data.exists():
        raise InputError(f"Cannot read {data}: there is no such file. Give a text file saved as UTF-8.")
    try:
        source = open_source(model)
    except UnsupportedModelError as unknown:
        if budget or methods:
            raise InputError(
                f"{model} is {unknown.kind}, which taut's engine does not run, so its layers are packed for PyTorch. "
                f"That takes a recipe, and no {given[0] if budget else 'kv'}. Leave it out."
            ) from None
        require_extra(
            "transformers",
            f"{model} is {unknown.kind}, which taut's engine does not run. Packing its layers",
            "torch",
            "transformers",
        )
    else:
        return compress_language_model(
            Compressor(source, data, chosen, progress), budget or named, methods, destination, force
        )
    from taut.nn.compress_pretrained import compress_module
    from taut.nn.swapping import DEFAULT_RECIPE

    return compress_module(model, destination, named or find_recipe(DEFAULT_RECIPE), data, force, chosen, progress)
