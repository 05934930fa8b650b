"""taut.compress: check everything, calibrate, fit, measure the written file, and publish the folder."""

import math
import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from taut.errors import InputError, ModelError, OutputError, TautWarning
from taut.fit.statistics import slabs
from taut.kernels.cpu import Cpu, choose_cpu
from taut.lm.chat import ChatTemplate, read_chat_template
from taut.lm.compression import calibration as text
from taut.lm.compression.fitting import write_weights
from taut.lm.compression.report import Report, model_card, report_data
from taut.lm.engine import Engine
from taut.lm.evaluation import CHUNK_TOKENS, compare
from taut.lm.recipes import DEFAULT_RECIPE, RECIPES, Recipe, find_recipe
from taut.lm.source import EDITABLE_FILES, LICENCE_FILES, SEALED_FILES, Source, open_source, packed_weights
from taut.lm.speed import measure_speed
from taut.lm.tokenizer import Tokenizer, has_tokenizer
from taut.store.folder import CARD, WEIGHTS, Manifest, describe_files, folder_bytes, write_manifest
from taut.store.hub import as_path
from taut.store.staging import check_destination, staged_folder
from taut.store.tensor_file import TensorFile

Progress = Callable[[str, float], None]

FILE_CHUNKS = 64
WRITTEN_CHUNKS = 32
HELD_OUT_CHUNKS = 4
OWN_TEXT = "the model's own text"
# The copy that writes the calibration text: quick to make, several times as fast as the original, and close to it.
DRAFT = replace(RECIPES["q6"], scale_tries=1)


@dataclass
class Texts:
    origin: str
    chunks: list[list[int]]


def compress(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    recipe: str = DEFAULT_RECIPE,
    calibration: str | os.PathLike[str] | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Compresses `model`, a folder or a name on the Hugging Face Hub, into the folder `output`.

    `calibration` is a file of plain text or JSON Lines; without one the model writes its own text. `force` replaces
    a taut model in `output`. `progress` is called with a stage's name and the share of that stage that is done.
    """
    chosen, cpu, destination = find_recipe(recipe), choose_cpu(threads), as_path("The output", output)
    report_progress = progress or (lambda stage, share: None)
    if os.path.realpath(destination) == os.path.realpath(as_path("The model", model)):
        raise OutputError(f"The output {destination} is the model's own folder. Choose another one.")
    check_destination(destination, force=force)
    file = None if calibration is None else as_path("The calibration file", calibration)
    documents = text.read_documents(file) if file else None
    source = open_source(model)
    _check_compressible(source)
    tokenizer, template = _text_tools(source, needed=file is not None)
    size = min(CHUNK_TOKENS, source.plan.context)

    fitting, held_out = Texts(OWN_TEXT, []), Texts(OWN_TEXT, [])
    if file and documents and tokenizer:
        chunks = text.chunks_of(documents, tokenizer, size)
        if not chunks:
            raise InputError(f"{file} holds no text. Give some, or leave out the calibration file.")
        # The end of the file is held out, if it can spare enough to give a steady figure.
        spare = HELD_OUT_CHUNKS if len(chunks) >= 4 * HELD_OUT_CHUNKS else 0
        fitting = Texts(file.name, text.spread(chunks[: len(chunks) - spare], FILE_CHUNKS))
        held_out = Texts(file.name, chunks[-spare:]) if spare else held_out
        _warn_if_short(source, fitting)

    needed = _estimated_bytes(source, chosen)
    if not held_out.chunks:
        needed = max(needed, _estimated_bytes(source, DRAFT))
    with staged_folder(destination, force=force, needed_bytes=needed) as folder, threadpool_limits(cpu.threads):
        if not held_out.chunks:
            count = HELD_OUT_CHUNKS + (0 if fitting.chunks else WRITTEN_CHUNKS)
            starts = text.openings(count, source.plan.vocabulary, tokenizer, template)
            written = _write_own_texts(source, starts, size, folder, cpu, report_progress)
            held_out.chunks, fitting.chunks = written[:HELD_OUT_CHUNKS], fitting.chunks or written[HELD_OUT_CHUNKS:]
        write_weights(source, chosen, fitting.chunks, folder / WEIGHTS, cpu, partial(report_progress, "Compressing"))
        report = _measure(source, chosen, fitting, held_out, folder, cpu, partial(report_progress, "Measuring"))
        return _complete_folder(source, report, folder)


def _check_compressible(source: Source) -> None:
    if source.manifest:
        raise ModelError(
            f"{source.name} is already compressed, in taut's format, and rounding it again would add to its error. "
            f"Compress the original, {source.manifest.about.get('source')}."
        )
    if source.plan.context < 4:
        raise ModelError(f"{source.name} has a context of {source.plan.context} tokens; calibration needs at least 4.")
    tensors = {f"{name}.weight": source.weights.dense(linear) for name, linear in source.plan.linears().items()}
    tensors |= {name: source.weights.tensor(name, size)[None] for name, size in source.plan.vectors()}
    for name, tensor in tensors.items():
        if not all(np.isfinite(slab).all() for _, slab in slabs(tensor)):
            raise ModelError(
                f"The tensor {name} of {source.name} holds NaN or infinity, and only finite weights can be rounded. "
                "Use an undamaged checkpoint."
            )
        source.weights.checkpoint.release()


def _text_tools(source: Source, *, needed: bool) -> tuple[Tokenizer | None, ChatTemplate | None]:
    if not needed and not has_tokenizer(source.folder):
        problem = f"{source.name} has no tokenizer.json, so the compressed model will take token ids but not text."
        warnings.warn(problem, TautWarning, stacklevel=3)
        return None, None
    tokenizer = Tokenizer(source.folder, source.plan.vocabulary)
    return tokenizer, read_chat_template(tokenizer)


def _warn_if_short(source: Source, texts: Texts) -> None:
    tokens = sum(map(len, texts.chunks))
    widest = max(source.plan.linears().values(), key=lambda linear: linear.inputs)
    if tokens < widest.inputs and len(texts.chunks) < FILE_CHUNKS:
        warnings.warn(
            f"{texts.origin} has {tokens:,} tokens, fewer than the {widest.inputs:,} inputs of {widest.name}, so the "
            "fit leans on damping. Give more text, or none to let the model write its own.",
            TautWarning,
            stacklevel=3,
        )


def _estimated_bytes(source: Source, recipe: Recipe) -> int:
    grids = recipe.grids(source.plan)
    shapes = [grids[name].shapes(linear.outputs, linear.inputs) for name, linear in source.plan.linears().items()]
    return sum(math.prod(codes) + 2 * math.prod(scales) for codes, scales in shapes)


def _write_own_texts(
    source: Source, starts: list[list[int]], size: int, folder: Path, cpu: Cpu, progress: Progress
) -> list[list[int]]:
    path = folder / "draft.safetensors"
    write_weights(source, DRAFT, [], path, cpu, partial(progress, "Drafting a quick copy"))
    engine = Engine(source.plan, packed_weights(TensorFile(path)), cpu)
    texts = text.write_texts(engine, starts, size, partial(progress, "Writing calibration text"))
    del engine  # Network file systems keep a mapped file under another name.
    path.unlink()
    return texts


def _measure(
    source: Source,
    recipe: Recipe,
    fitting: Texts,
    held_out: Texts,
    folder: Path,
    cpu: Cpu,
    advance: Callable[[float], None],
) -> Report:
    plan = source.plan
    engine = Engine(plan, packed_weights(TensorFile(folder / WEIGHTS)), cpu)
    quality = compare(engine, Engine(plan, source.weights, cpu), held_out.chunks, lambda share: advance(0.8 * share))
    source.weights.checkpoint.release()
    speed = measure_speed(engine, min(512, plan.context), min(64, plan.context), repetitions=2)
    advance(1.0)
    matrices = sum(source.weights.dense(linear).nbytes for linear in plan.linears().values())
    return Report(
        # A local path is its owner's business, and the card may be published.
        source=Path(os.path.abspath(source.folder)).name if source.is_local else source.name,  # noqa: PTH100
        recipe=recipe.name,
        weights=plan.weight_count(),
        source_bytes=matrices + sum(source.weights.tensor(name, size).nbytes for name, size in plan.vectors()),
        folder_bytes=0,
        bits_per_weight=0.0,
        calibration=fitting.origin,
        calibration_tokens=sum(map(len, fitting.chunks)),
        held_out=held_out.origin,
        scored_tokens=quality.scored_tokens,
        kl=quality.kl,
        top1_agreement=quality.top1_agreement,
        prefill_tokens_per_s=speed.prefill_tokens_per_s or 0.0,
        decode_tokens_per_s=speed.decode_tokens_per_s or 0.0,
        threads=cpu.threads,
        kernels=cpu.tier,
    )


def _complete_folder(source: Source, report: Report, folder: Path) -> Report:
    """The manifest comes last, so the folder does not load until it is whole."""

    def carry(names: tuple[str, ...]) -> list[str]:
        present = [name for name in names if (source.folder / name).is_file()]
        for name in present:
            shutil.copyfile(source.folder / name, folder / name)
        return present

    carry(LICENCE_FILES)
    files = describe_files(folder, [WEIGHTS, *carry(SEALED_FILES)], carry(EDITABLE_FILES))
    # The card and the manifest state the size of the folder that holds them, so they are rewritten until it fits.
    size = folder_bytes(folder)
    while True:
        report = replace(report, folder_bytes=size, bits_per_weight=8 * size / report.weights)
        (folder / CARD).write_text(model_card(report), encoding="utf-8")
        write_manifest(folder, Manifest(files, report_data(report)))
        if (written := folder_bytes(folder)) <= size:
            with (folder / CARD).open("a") as card:
                card.write("\n" * (size - written))
            return report
        size = written
