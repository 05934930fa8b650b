"""Generate the sample answers of a comparison."""

from collections.abc import Sequence

from taut.errors import InputError
from taut.lm.generate.engine import Engine, Feed
from taut.lm.models.source import Source
from taut.lm.text.prompts import Prompts
from taut.lm.text.tokenizer import has_tokenizer

ANSWER_TOKENS = 48
_QUESTIONS = ("Why is the sky blue?", "Write a Python function that reverses a string.", "What is 17 times 6?")
_OPENINGS = ("The sky is blue because", "def reverse(text):", "17 times 6 is")


class Questions:
    """The prompts that every model answers, with greedy decoding. A model without a chat template continues them."""

    def __init__(self, source: Source, given: Sequence[str] | None, most_tokens: int) -> None:
        self._prompts, self._context, self._most_tokens = Prompts(source), source.plan.context, most_tokens
        self.texts, self._encoded = list[str](), list[list[int]]()
        if not given and not (most_tokens and has_tokenizer(source.folder)):
            return
        if not most_tokens:
            raise InputError("--prompt is given, and --answer-tokens 0 turns the answers off. Leave one out.")
        for text in given or (_QUESTIONS if self._prompts.template else _OPENINGS):
            try:
                self._encoded.append(self._encode(text))
                self.texts.append(text)
            except InputError:
                if given:  # A built-in prompt that does not suit the model is only left out.
                    raise

    def _encode(self, text: str) -> list[int]:
        prompts, messages = self._prompts, [{"role": "user", "content": text}]
        prompt = prompts.render(messages, answers_at_once=True) if prompts.template else text
        return prompts.with_room(prompts.encode(prompt, self._context), self._context)

    def answers(self, engine: Engine) -> list[str]:
        return [self._answer(engine, tokens) for tokens in self._encoded]

    def _answer(self, engine: Engine, prompt: list[int]) -> str:
        ends, sequence = self._prompts.end_tokens(chat=bool(self._prompts.template)), engine.new_sequence()
        answer: list[int] = []
        while len(answer) < min(self._most_tokens, self._context - len(prompt)):
            (logits,) = engine.forward(Feed(sequence, answer[-1:] or prompt))
            if (token := int(logits.argmax())) in ends:
                return self._prompts.tokenizer.decode(answer)
            answer.append(token)
        return self._prompts.tokenizer.decode(answer) + "..."
