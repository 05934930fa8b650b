"""Define `taut eval`."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

from taut.cli import options
from taut.cli.options import Folder, Json, Threads
from taut.cli.output import print_json, print_rows
from taut.errors import InputError
from taut.kernels.choice import choose_device
from taut.kernels.device import PAGE_SLOTS
from taut.lm.generate.cache_settings import open_engine, prompt_codec, read_settings
from taut.lm.generate.engine import Engine
from taut.lm.models.source import open_source
from taut.lm.text.prompts import Prompts
from taut.report.meaning import kl_in_words
from taut.report.terminal import note, progress_display
from taut.store.hub import as_path

_UNQUANTIZED = 2 * PAGE_SLOTS  # A query reads the first page of the KV cache, and its own, at 16 bits.


def evaluate(
    folder: Folder,
    text: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The text, data set or folder to score. Do not use the calibration text."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="The model to compare with, usually the original.  [default: DIR with a full f16 KV cache]",
        ),
    ] = None,
    chunks: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The number of chunks to score.  [default: up to 16, or 4 if --context is over 512]"
        ),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="TOKENS", help="The length of each chunk. At most its last 255 tokens are scored.  [default: 512]"
        ),
    ] = None,
    needles: Annotated[
        int | None, typer.Option(metavar="N", help="Also run a needle-in-a-haystack test with this many needles.")
    ] = None,
    questions: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Multiple-choice questions or last words to predict, as JSON Lines."),
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Ask only the first N questions.")] = None,
    kv: options.Kv = "f16",
    kv_budget: options.KvBudget = None,
    kv_policy: options.KvPolicy = None,
    kv_store: options.KvStore = None,
    threads: Threads = None,
    device: options.Device = "cpu",
    as_json: Json = False,
) -> None:
    """Measure KL divergence and perplexity on your text, or count the answers that change on your questions.

    This compares the model's next-token predictions with those of --reference, as llama-perplexity does. A KL
    divergence of 0 means that they are identical. Without --reference, it measures the loss that the --kv options add,
    or else only the perplexity and the accuracy.
    """
    from taut.lm.measure import answers, evaluation
    from taut.lm.measure.needles import hide_needles, needles_found
    from taut.lm.measure.questions import read_questions

    if text is None and questions is None:
        raise InputError("There is nothing to score. Give --text, --questions or both.")
    _require("--text", text, chunks=chunks, context=context, needles=needles, kv_store=kv_store)
    _require("--questions", questions, limit=limit)
    chosen, settings = choose_device(device, threads), read_settings(kv, kv_budget, kv_policy, kv_store)
    path = None if text is None else as_path("--text", text)
    asked = [] if questions is None else read_questions(as_path("--questions", questions), limit)
    source = open_source(folder)
    other = source if reference is None else open_source(reference)
    scored = evaluation.read_chunks(source, other, path, chunks, context) if path else []
    encoded = answers.encode_for_both(asked, source, other) if asked else []
    if scored and settings.budget and settings.budget >= len(scored[0]) - 1:
        note(
            f"Warning: Chunks of {len(scored[0]):,} tokens fit in the budget of {settings.budget:,}, so nothing is "
            "evicted. Give a longer --context."
        )
    if encoded and settings.budget and all(len(each.prompt) <= settings.budget for each in encoded[0]):
        note(f"Warning: Every question fits in the budget of {settings.budget:,} tokens, so nothing is evicted there.")
    if encoded and settings.encoding in ("q8", "q4", "qjl") and max(each.length for each in encoded[0]) <= _UNQUANTIZED:
        note(
            f"Warning: The KV cache is not quantized within {_UNQUANTIZED} tokens, and no question is longer. So the "
            f"answers do not show what --kv {settings.encoding} loses. Give longer questions, or --text."
        )
    haystack = None if needles is None else hide_needles(Prompts(source), scored[0], needles)
    engine = open_engine(source, chosen, settings)
    is_alone = reference is None and settings.is_lossless and not haystack
    baseline = None if is_alone else Engine(other.plan, other.weights, chosen)
    codec = prompt_codec(source, engine, settings)
    facts: dict[str, Any] = {}
    with progress_display() as progress:
        if scored and baseline:
            expected = partial(evaluation.log_probabilities, baseline)
            quality = evaluation.score(engine, expected, scored, partial(progress, "Scoring"), codec)
            facts = asdict(quality) | {"context": len(scored[0]), "cache": str(settings)}
        elif scored:
            perplexity, tokens = evaluation.perplexity_of(engine, scored, partial(progress, "Scoring"))
            facts = {"perplexity": perplexity, "scored_tokens": tokens, "context": len(scored[0])}
        if haystack and baseline:
            subjects = evaluation.Subject(engine, codec), evaluation.Subject(baseline)
            facts["needles"] = needles
            facts["needles_found"] = needles_found(subjects[0], haystack, partial(progress, "Needles"))
            facts["reference_needles_found"] = needles_found(
                subjects[1], haystack, partial(progress, "Needles (reference)")
            )
        if encoded:
            ours = answers.answer_questions(engine, encoded[0], partial(progress, "Answering"))
            advance = partial(progress, "Answering (reference)")
            theirs = answers.answer_questions(baseline, encoded[1], advance) if baseline else None
            facts |= answers.summarize(ours, theirs)
    if as_json:
        return print_json(facts)
    print_rows([*(_text_rows(facts) if scored else []), *(_question_rows(facts) if asked else [])])


def _require(needed: str, given: object, **dependents: object) -> None:
    for name, value in dependents.items():
        if given is None and value is not None:
            raise InputError(
                f"--{name.replace('_', '-')} applies to {needed}, which is not given. Give both, or neither."
            )


def _text_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    scored = "Scored on", f"{facts['scored_tokens']:,} tokens, at the ends of chunks of {facts['context']:,}"
    if "kl" not in facts:
        yield from [("Perplexity", f"{facts['perplexity']:.3f}"), scored]
        return
    yield "KL divergence", f"{facts['kl']:.5f} +/- {facts['kl_standard_error']:.5f} nats"
    yield "In words", kl_in_words(facts["kl"])
    yield "Top-1 agreement", f"{facts['top1_agreement']:.1%}"
    yield "Perplexity", f"{facts['perplexity']:.3f} (reference: {facts['reference_perplexity']:.3f})"
    yield from [scored, ("KV cache", facts["cache"])]
    if "needles" in facts:
        yield (
            "Needles found",
            f"{facts['needles_found']} of {facts['needles']} (reference: {facts['reference_needles_found']})",
        )


def _question_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    accuracy = f"{facts['accuracy']:.1%} of {facts['questions']:,} questions"
    if "changed_answers" not in facts:
        yield "Accuracy", accuracy
        return
    yield "Accuracy", f"{accuracy} (reference: {facts['reference_accuracy']:.1%})"
    changed = f"{facts['changed_answers']:,} ({facts['changed_answers'] / facts['questions']:.1%})"
    kinds = {"right to wrong": facts["now_wrong"], "wrong to right": facts["now_right"]}
    kinds["one wrong answer to another"] = facts["changed_answers"] - sum(kinds.values())
    yield "Changed answers", f"{changed}: {', '.join(f'{count:,} from {kind}' for kind, count in kinds.items())}"
