"""Measure `--compress-prompt` on XQuAD: the time to the first token, and the F1 of the answers.

See docs/prompt-compression.md. XQuAD is by Artetxe, Ruder and Yogatama (2020).
Give the path of xquad.en.json, which may be gzipped.
"""

import argparse
import gzip
import json
import re
import statistics
import string
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import taut
from taut.lm.generate.prompt_compression import PromptCompressor
from taut.lm.text.chat import Messages
from taut.lm.text.passages import Document

DEVELOPMENT_ARTICLES = 16  # The method was chosen on these, so they are left out.
OPENING = "Read the text, and answer the question after it.\n\n"
ENDING = "Question: {}\nAnswer with only a few words from the text."
VARIANTS = ("full", "compressed", "truncated", "random")


class Question(NamedTuple):
    text: str
    answer: str
    start: int  # The answer begins at this character of the context.


def contexts(path: Path, model: taut.Model, tokens: int) -> Iterator[tuple[str, list[Question]]]:
    """Join consecutive paragraphs until they have about this many tokens."""
    data = path.read_bytes()
    articles = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["data"]
    text, questions = "", list[Question]()
    for paragraph in (each for article in articles[DEVELOPMENT_ARTICLES:] for each in article["paragraphs"]):
        for asked in paragraph["qas"]:
            answer = asked["answers"][0]
            questions.append(Question(asked["question"].strip(), answer["text"], len(text) + answer["answer_start"]))
        text += paragraph["context"] + "\n\n"
        if len(model.encode(text)) > tokens - 100:
            yield text, questions
            text, questions = "", []


def as_messages(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def f1(reply: str, answer: str) -> float:
    """Return SQuAD's F1: the overlap of the words, without case, punctuation or articles."""

    def words(text: str) -> Counter[str]:
        plain = text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", plain).split())

    common = (words(reply) & words(answer)).total()
    return 2 * common / (words(reply).total() + words(answer).total()) if common else 0


def mean_and_error(values: list[float]) -> str:
    return f"{100 * statistics.fmean(values):5.1f} ± {100 * statistics.stdev(values) / len(values) ** 0.5:4.1f}"


def speed(options: argparse.Namespace) -> None:
    """Time each context whole and compressed, in turns. Neither model has seen it before."""
    whole = taut.load(options.large, threads=options.threads)
    whole.generate("Hi", max_tokens=1)
    start = time.perf_counter()
    short = taut.load(options.large, threads=options.threads, compress_prompt=options.small, compress_keep=options.keep)
    print(f"Loading with the compressor, which times both models: {time.perf_counter() - start:.1f} s")
    ratios = []
    for number, (text, questions) in zip(
        range(options.contexts or 3), contexts(options.xquad, whole, options.tokens), strict=False
    ):
        messages, seconds, tokens = as_messages(OPENING + text + ENDING.format(questions[0].text)), {}, {}
        for model in (whole, short)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            reply = model.stream(messages, max_tokens=1)
            "".join(reply)
            seconds[model], tokens[model] = time.perf_counter() - start, reply.stats.prompt_tokens
        ratios.append(seconds[whole] / seconds[short])
        shown = ", ".join(f"{tokens[model]:,} tokens in {seconds[model]:.1f} s" for model in (whole, short))
        print(f"{shown}: {ratios[-1]:.2f} x", flush=True)
    print(f"The first token comes {statistics.median(ratios):.2f} x sooner (the median).")


def quality(options: argparse.Namespace) -> None:
    """Answer the same questions from the whole context, and from three ways of keeping a share of its passages."""
    model = taut.load(options.large, threads=options.threads)
    compressor = PromptCompressor(options.small, model._engine, model._prompts, options.keep)
    scorer, random = compressor._scorer, np.random.default_rng(0)
    scores: dict[str, list[float]] = {name: [] for name in VARIANTS}
    spans: dict[str, list[float]] = {name: [] for name in VARIANTS}
    lengths: dict[str, list[int]] = {name: [] for name in VARIANTS}
    for _, (text, questions) in zip(
        range(options.contexts or 6), contexts(options.xquad, model, options.tokens), strict=False
    ):
        asked = [questions[at] for at in random.permutation(len(questions))[: options.questions]]
        documents = [Document.of(OPENING + text + ENDING.format(question.text)) for question in asked]
        # The baselines ignore the question, so one choice serves all, and their prompts share a prefix.
        first, count = documents[0], len(documents[0].passages)
        truncated = np.logical_and.accumulate(compressor.select(first, -np.arange(count))).tolist()
        kept = {
            "full": [[True] * count] * len(asked),
            "truncated": [truncated] * len(asked),
            "random": [compressor.select(first, random.random(count))] * len(asked),
            "compressed": [
                compressor.select(each, scorer.scores(*scorer.inputs(each.passages, each.question)))
                for each in documents
            ],
        }
        for name, choices in kept.items():
            prompts = [as_messages(each.with_only(own)) for each, own in zip(documents, choices, strict=True)]
            lengths[name] += [len(model.encode(prompt)) for prompt in prompts]
            spans[name] += map(has_answer, documents, choices, asked)
            if not options.no_answers:
                replies = model.batch(prompts, max_tokens=24, stop="\n")
                scores[name] += [f1(reply, each.answer) for reply, each in zip(replies, asked, strict=True)]
        print(f"\n{len(spans['full'])} questions   tokens  answer kept, %            F1  F1 less the full prompt's")
        for name in VARIANTS:
            gains = [own - full for own, full in zip(scores[name], scores["full"], strict=True)]
            answered = f"{mean_and_error(scores[name])}  {mean_and_error(gains)}" if gains else ""
            print(f"{name:<14}{statistics.fmean(lengths[name]):7.0f}    {mean_and_error(spans[name])}  {answered}")
        print(end="", flush=True)


def has_answer(document: Document, kept: list[bool], question: Question) -> bool:
    """Say whether all of the answer's own span is in the kept text."""
    sizes = [len(document.opening), *map(len, document.passages), len(document.ending)]
    start = len(OPENING) + question.start
    return bool(np.repeat([True, *kept, True], sizes)[start : start + len(question.answer)].all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["speed", "quality"])
    parser.add_argument("large")
    parser.add_argument("small")
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--tokens", type=int, default=2000, help="the length of a context")
    parser.add_argument("--keep", type=float, default=0.5)
    parser.add_argument("--contexts", type=int, help="3 for speed and 6 for quality by default")
    parser.add_argument("--questions", type=int, default=8, help="for each context, in quality")
    parser.add_argument("--no-answers", action="store_true", help="only count how often the answer's span is kept")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Message . was compressed", taut.TautWarning)
    (speed if options.mode == "speed" else quality)(options)


if __name__ == "__main__":
    main()
