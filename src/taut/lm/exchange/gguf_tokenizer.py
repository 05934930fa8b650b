"""Write tokenizer.json as GGUF metadata. llama.cpp has its own code for each pre-tokenizer, and one must match."""

import json
import re
import warnings
from typing import Any

from gguf import GGUFWriter, TokenType

from taut.errors import OutputError, TautWarning
from taut.lm.models.gguf.splittings import SPLITTINGS, step_name
from taut.lm.models.gguf.tokenizer import SPACE
from taut.lm.models.source import Source
from taut.lm.text.prompts import Prompts
from taut.lm.text.templates import read_template_texts


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if not part else [step for inner in part[key] for step in _steps(inner, key)] if key in part else [part]


def add_tokenizer(writer: GGUFWriter, source: Source, model_name: str, nearest: str | None) -> None:
    """Write the tokenizer. If no pre-tokenizer of llama.cpp's matches, take `nearest`, or refuse without one."""
    prompts = Prompts(source)
    tokenizer, size = prompts.tokenizer, source.plan.vocabulary
    described = json.loads(tokenizer.as_json())
    model, splitting = described["model"], _steps(described["pre_tokenizer"], "pretokenizers")
    normalizing = _steps(described["normalizer"], "normalizers")

    def refuse(found: str) -> OutputError:
        return OutputError(
            f"Cannot export {source.name} to GGUF: its tokenizer has {found}, for which taut knows no equal in "
            "llama.cpp. Export it with --to hf, and convert that with llama.cpp's own script."
        )

    if model["type"] != "BPE":
        raise refuse(f"a {model['type']} model")
    by_pieces = bool(model.get("byte_fallback"))
    if others := {step["type"] for step in normalizing} - ({"Prepend", "Replace"} if by_pieces else {"NFC"}):
        raise refuse(f"the normalizer {min(others)}")
    tokens, types = [f"[PAD{number}]" for number in range(size)], [TokenType.UNUSED] * size
    for text, number in model["vocab"].items():
        if number < size:
            is_byte = by_pieces and re.fullmatch("<0x[0-9A-F]{2}>", text)
            tokens[number], types[number] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in (added for added in described["added_tokens"] if added["id"] < size):
        text, special = added["content"], added["special"]
        tokens[added["id"]] = text.replace(SPACE, " ") if by_pieces and not special else text
        types[added["id"]] = TokenType.CONTROL if special else TokenType.USER_DEFINED
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]

    if by_pieces:
        if others := {step["type"] for step in splitting} - {"Metaspace", "Split"}:
            raise refuse(f"the pre-tokenizer {min(others)}")
        # llama.cpp joins the neighbours that give the best piece, so a piece scores by its earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        prepends = (
            s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in normalizing + splitting
        )
        writer.add_add_space_prefix(any(prepends))
    else:
        names = tuple(map(step_name, splitting))
        wanted = names, bool(model.get("ignore_merges"))
        if not (name := next((n for n, own in SPLITTINGS.items() if (own.steps, own.ignores_merges) == wanted), None)):
            if not (name := nearest):
                raise refuse(f"the pre-tokenizer {', '.join(names):.200}")
            problem = f"llama.cpp splits text by its rule {name}, which is not the rule of {source.name}'s tokenizer."
            warnings.warn(f"{problem} Some texts will get other tokens there.", TautWarning, stacklevel=3)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        # The list cannot be empty, and these two never meet within a word.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["a ."])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_name(writer, model_name, described["added_tokens"])
    _add_special_tokens(writer, source, prompts)
    writer.add_chat_template(
        [{"name": name, "template": text} for name, (_, text) in read_template_texts(tokenizer).items()]
    )


def _add_name(writer: GGUFWriter, name: str, added_tokens: list[dict[str, Any]]) -> None:
    """Write the model's name.

    GGUF cannot say that a token strips the spaces beside it. llama.cpp assumes so if the name holds "phi3".
    """
    swallowing = [added["content"] for added in added_tokens if added["lstrip"] or added["rstrip"]]
    # Under such a name it cannot load a model that lacks one of these.
    has_its_tokens = {"</s>", "<unk>", "<s>", "<|endoftext|>"} <= {added["content"] for added in added_tokens}
    if has_its_tokens and "<|end|>" in swallowing:
        name, swallowing = name if re.search("(?i)phi-?3", name) else f"{name} (phi3)", []
    elif not has_its_tokens:
        name = re.sub("(?i)(phi)-?3", r"\1 3", name)
    if swallowing:
        problem = f"The token {swallowing[0]!r:.40} swallows the spaces beside it, and in llama.cpp it will not."
        warnings.warn(f"{problem} Leave those spaces out of your prompts.", TautWarning, stacklevel=3)
    writer.add_name(name)


def _add_special_tokens(writer: GGUFWriter, source: Source, prompts: Prompts) -> None:
    tokenizer, size = prompts.tokenizer, source.plan.vocabulary
    ids = {role: tokenizer.token_id(role) for role in ("bos", "eos", "unk", "pad")}
    first = [*tokenizer.opening, ids["bos"], *source.config.integers("bos_token_id")]
    ends = [
        *dict.fromkeys(
            end for end in [ids["eos"], *sorted(prompts.end_tokens(chat=True))] if end is not None and 0 <= end < size
        )
    ]
    if len(ends) > 3:
        problem = (
            f"{source.name} has {len(ends)} end tokens, and GGUF names three, so llama.cpp may not stop at {ends[3:]}."
        )
        warnings.warn(f"{problem} Give those to it as stop strings.", TautWarning, stacklevel=3)
    adders = [writer.add_bos_token_id, writer.add_unk_token_id, writer.add_pad_token_id]
    adders += [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    numbers = [next((number for number in first if number is not None), None), ids["unk"], ids["pad"], *ends]
    for add, number in zip(adders, numbers, strict=False):
        if number is not None and 0 <= number < size:
            add(number)
    writer.add_add_bos_token(bool(tokenizer.opening))
    writer.add_add_eos_token(len(tokenizer.encode("", add_special_tokens=True)) > len(tokenizer.opening))
