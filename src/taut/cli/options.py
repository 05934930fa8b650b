"""Define the arguments and options that several commands share."""

from typing import Annotated

import typer

Folder = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="The model, compressed or not: a stored name, a folder, a GGUF file, or NAME[:GGUF_TAG][@REVISION] on the "
        "Hugging Face Hub.",
    ),
]
Threads = Annotated[int | None, typer.Option(help="The number of CPU threads.  [default: one per available core]")]
Device = Annotated[str, typer.Option(metavar="cpu|cuda", help="The device to run on. Use cuda:N to choose a GPU.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
MaxTokens = Annotated[int, typer.Option(help="The maximum number of tokens to generate.")]
Temperature = Annotated[float | None, typer.Option(help="The sampling temperature. 0 is greedy decoding.")]
TopK = Annotated[int | None, typer.Option(help="Sample from the k most likely tokens. 0 turns this off.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the most likely tokens whose probabilities add up to p.")]
MinP = Annotated[float | None, typer.Option(help="Ignore tokens less than p times as likely as the top token.")]
Penalty = Annotated[float | None, typer.Option(help="Penalize tokens that have already appeared. 1 turns this off.")]
Think = Annotated[
    bool | None,
    typer.Option(
        "--think/--no-think", help="Turn the model's reasoning on or off.  [default: set by its chat template]"
    ),
]
Seed = Annotated[int | None, typer.Option(help="The random seed, which makes sampling reproducible.")]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="Stop generating at this text. You may give several.")
]
JsonSchema = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|JSON", help="Constrain the reply to JSON that follows this schema. Give {} for any JSON."
    ),
]
Draft = Annotated[
    str | None,
    typer.Option(
        metavar="DIR|none",
        help="A small model with the same vocabulary, as a draft for speculative decoding.  "
        "[default: the model's own multi-token head, if it has one]",
    ),
]
Lookup = Annotated[bool, typer.Option(help="Speculative decoding by prompt lookup, which speeds up edits and quotes.")]
System = Annotated[str | None, typer.Option(help="The system prompt.")]
Kv = Annotated[
    str, typer.Option(metavar="ENCODING", help="The KV cache type: f16, or the smaller q8, q4, qjl or palu.")
]
KvBudget = Annotated[
    int | None,
    typer.Option(metavar="TOKENS", help="Evict from the KV cache, so that decoding attends to about this many tokens."),
]
KvPolicy = Annotated[
    str | None,
    typer.Option(
        metavar="POLICY", help="The eviction policy: rocketkv or fastgen.  [default: rocketkv with --kv-budget]"
    ),
]
KvStore = Annotated[
    str | None,
    typer.Option(
        metavar="memory|DIR",
        help="Offload idle conversations to a lossy prompt cache, in memory or on disk. "
        "The model must have been compressed with --kv kvtc.",
    ),
]
