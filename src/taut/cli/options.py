"""Arguments and options that several commands share."""

from typing import Annotated

import typer

Folder = Annotated[
    str,
    typer.Argument(
        metavar="DIR", help="A taut folder, or an uncompressed model: a folder, or a hub name as NAME or NAME@REVISION."
    ),
]
Threads = Annotated[int | None, typer.Option(help="Threads to use.  [default: the cores that are available]")]
Device = Annotated[str, typer.Option(metavar="cpu|cuda", help="Where to run; cuda:N names one of several GPUs.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
MaxTokens = Annotated[int, typer.Option(help="The longest reply, in tokens.")]
Temperature = Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens; 0 is all.")]
TopP = Annotated[float | None, typer.Option(help="Sample among the likeliest tokens that reach this probability.")]
MinP = Annotated[float | None, typer.Option(help="Drop tokens below this share of the top probability.")]
Penalty = Annotated[float | None, typer.Option(help="Above 1, tokens already seen become less likely.")]
Think = Annotated[
    bool | None,
    typer.Option("--think/--no-think", help="Whether the model reasons first.  [default: as its chat template has it]"),
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="Cut the reply at this text. May be repeated.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Kv = Annotated[str, typer.Option(metavar="ENCODING", help="Of the KV cache: f16, q8, q4, qjl or palu.")]
KvBudget = Annotated[
    int | None, typer.Option(metavar="TOKENS", help="Evict from a longer cache, and read about this many.")
]
KvPolicy = Annotated[
    str | None,
    typer.Option(metavar="POLICY", help="How to evict: rocketkv or fastgen.  [default: rocketkv, with a budget]"),
]
KvStore = Annotated[
    str | None,
    typer.Option(metavar="memory|DIR", help="Code idle conversations with KVTC, and restore them from there."),
]
