"""Register the model type `taut` with lm-evaluation-harness.

`python -m taut.harness` runs the harness's own command line, with that type available.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from taut.errors import InputError, TautError
from taut.extras import require_extra
from taut.graph.executor import BATCH_ROWS
from taut.lm.generate.engine import Feed
from taut.lm.generate.snapshots import SnapshotPlan
from taut.lm.measure.evaluation import log_softmax
from taut.lm.state.sequence import shared_length
from taut.lm.text.chat import ChatOptions
from taut.loading import load

try:
    require_extra("lm-eval", "taut.harness", "lm_eval")
except TautError as missing:
    if __name__ == "__main__":
        sys.exit(f"Error: {missing}")
    raise

import lm_eval.models  # noqa: F401 (the built-in types are listed only while the registry is empty)
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

__all__ = ["TautLM"]

_MOST_NEW_TOKENS = 256  # This matches the harness's usual default.
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens")


@register_model("taut")
class TautLM(TemplateLM):
    """A taut model that lm-evaluation-harness can evaluate.

    `pretrained` and `options` are passed to `taut.load`. The batch size is ignored. The device is ignored too, because
    the harness passes a GPU even if the user did not ask for one.
    """

    def __init__(
        self,
        pretrained: str = "",
        max_length: int | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        known = [name for name in load.__kwdefaults__ or {} if name != "device"]
        if (unknown := options.keys() - {*known}) or not pretrained:
            found = f"the unknown {min(unknown)}" if unknown else "no model"
            raise InputError(
                f"model_args names {found}. Give pretrained=DIR, and any of max_length, {', '.join(known)}."
            )
        self._name, self._model = str(pretrained), load(str(pretrained), **options)
        self._engine, self._prompts = self._model._engine, self._model._prompts
        self.max_length = min(max_length or self._model.context_length, self._model.context_length)
        self._sequence = self._engine.new_sequence()

    @property
    def eot_token_id(self) -> int:
        end = self._prompts.tokenizer.token_id("eos")
        return min(self._prompts.end_tokens(chat=False), default=0) if end is None else end

    @property
    def prefix_token_id(self) -> int:
        start = self._prompts.tokenizer.token_id("bos")
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        # Without a generation prompt, the last message is the start of the reply.
        options = ChatOptions(continue_final_message=not add_generation_prompt)
        return self._prompts.render(chat_history, None, options).text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self._prompts.tokenizer
        if add_special_tokens is None:  # A chat template adds the BOS token itself.
            add_special_tokens = not string.startswith(tokenizer.special_tokens.get("bos_token", "\0"))
        return tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """Return the continuation's log-likelihood, and whether greedy decoding would produce it.

        The KV cache of any prefix that is shared with the previous call is reused.
        """
        if len(continuation) > self.max_length:
            raise InputError(
                f"A continuation has {len(continuation)} tokens, over the context of {self.max_length}. Shorten it."
            )
        if not continuation:
            return 0.0, True
        tokens, sequence = ((context or [self.prefix_token_id]) + continuation)[-self.max_length - 1 :], self._sequence
        first = len(tokens) - len(continuation) - 1  # Scoring starts at this position.
        shared = min(first, shared_length(np.array(sequence.tokens), np.array(tokens)))
        sequence.rewind(shared)
        sequence.prompt_length = first + 1
        sequence.expect(len(tokens) - 1)
        # The next request often has the same context, or the same examples before it.
        snapshots = SnapshotPlan()
        snapshots.add_parting(shared)
        snapshots.start(sequence, first, is_kept=len(continuation) > sequence.rewind_reach)
        while (stop := snapshots.next_stop(sequence)) <= first:
            self._engine.forward(Feed(sequence, tokens[len(sequence.tokens) : stop], 0))
            snapshots.after_batch(sequence)
        total, is_greedy = 0.0, True
        for start in range(first, len(tokens) - 1, BATCH_ROWS):
            targets = tokens[start + 1 : start + 1 + BATCH_ROWS]
            logits = self._engine.forward(
                Feed(sequence, tokens[len(sequence.tokens) : start + len(targets)], len(targets))
            )
            is_greedy &= logits.argmax(axis=1).tolist() == targets
            total += float(log_softmax(logits, self._engine)[np.arange(len(targets)), targets].sum(dtype=np.float64))
        return total, is_greedy

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        answers = {}
        for index in _shown(sorted(range(len(requests)), key=lambda at: requests[at][1:]), disable_tqdm):
            texts, context, continuation = requests[index]
            answers[index] = self._score(context, continuation)
            self.cache_hook.add_partial("loglikelihood", texts, answers[index])
        return [answers[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        answers = []
        for request in _shown(requests, disable_tqdm):
            windows = get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
            answers.append(sum((self._score(*make_disjoint_window(window))[0] for window in windows), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, answers[-1])
        return answers

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        answers = []
        for request in _shown(requests, disable_tqdm):
            context, options = request.args[0], dict(request.args[1])
            lengths = [options.pop(key) for key in _LENGTH_KEYS if key in options]
            options["max_tokens"] = min(int(lengths[0]) if lengths else _MOST_NEW_TOKENS, self.max_length - 1)
            until = options.pop("until", None) or []
            options["stop"] = [stop for stop in ([until] if isinstance(until, str) else until) if stop]
            if (samples := options.pop("do_sample", None)) is not None:
                options["temperature"] = options.get("temperature", 1.0) if samples else 0.0
            if options.get("num_beams") == 1:
                del options["num_beams"]
            if options.get("top_k") == -1:  # vLLM uses -1 to turn top-k off.
                del options["top_k"]
            tokens = self.tok_encode(context)[options["max_tokens"] - self.max_length :]
            answers.append("".join(self._model._reply(tokens, options, plain=True, chat=True)))
            self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers


def _shown(items: Iterable[Any], hidden: bool) -> Iterable[Any]:
    return tqdm(items, desc="Running requests", disable=hidden)  # type: ignore[no-any-return]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except TautError as error:
        sys.exit(f"Error: {error}")
