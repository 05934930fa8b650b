"""taut serve."""

from typing import Annotated

import typer

from taut.cli import options
from taut.cli.output import note
from taut.lm.server.settings import ServerSettings


def serve(
    folder: options.Folder,
    port: Annotated[int, typer.Option(help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is all of them.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="TAUT_API_KEY", help="Ask every client for this key.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The model's id, which requests must then give.  [default: the folder's name]")
    ] = None,
    max_streams: Annotated[int, typer.Option(help="Replies in one batch.")] = ServerSettings.max_streams,
    max_queue: Annotated[int, typer.Option(help="Replies that may wait; more get a 429.")] = ServerSettings.max_queue,
    cache_memory: Annotated[str, typer.Option(metavar="SIZE", help="The cap on the KV cache.")] = str(
        ServerSettings.cache_memory
    ),
    idle_seconds: Annotated[
        float | None, typer.Option(help="That a conversation keeps its pages.  [default: 600, or 30 with --kv-store]")
    ] = None,
    draft: Annotated[
        str | None, typer.Option(metavar="DIR", help="A small model with the same tokens, to guess ahead.")
    ] = None,
    lookup: Annotated[bool, typer.Option(help="Guess ahead from text that came before.")] = ServerSettings.lookup,
    kv: options.Kv = "f16",
    kv_budget: options.KvBudget = None,
    kv_policy: options.KvPolicy = None,
    kv_store: options.KvStore = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
) -> None:
    """Put a model behind the OpenAI API. A request may have up to 4 MB."""
    from taut.lm.server import runner

    limits = max_streams, max_queue, cache_memory, idle_seconds
    settings = ServerSettings(
        folder, name, api_key, *limits, draft, lookup, kv, kv_budget, kv_policy, kv_store, threads, device
    )
    runner.serve(settings, host, port, note)
