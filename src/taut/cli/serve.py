"""Define `taut serve`."""

from typing import Annotated

import typer

from taut.cli import options
from taut.lm.server.settings import ServerSettings
from taut.report.terminal import note


def serve(
    folder: options.Folder,
    port: Annotated[int, typer.Option(help="The port to listen on. 0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 means all of them.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="TAUT_API_KEY", help="Require this key from every client.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The model's id, which requests must then give.  [default: the folder's name]")
    ] = None,
    max_streams: Annotated[
        int, typer.Option(help="The most replies that are generated concurrently.")
    ] = ServerSettings.max_streams,
    max_queue: Annotated[
        int, typer.Option(help="The most replies that may wait in the queue. Further requests get a 429.")
    ] = ServerSettings.max_queue,
    cache_memory: Annotated[str, typer.Option(metavar="SIZE", help="The most memory that the KV cache may use.")] = str(
        ServerSettings.cache_memory
    ),
    idle_seconds: Annotated[
        float | None,
        typer.Option(help="Seconds to keep an idle conversation's KV cache.  [default: 600, or 30 with --kv-store]"),
    ] = None,
    draft: options.Draft = None,
    lookup: options.Lookup = ServerSettings.lookup,
    kv: options.Kv = "f16",
    kv_budget: options.KvBudget = None,
    kv_policy: options.KvPolicy = None,
    kv_store: options.KvStore = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
) -> None:
    """Serve a model with an OpenAI-compatible API. A request may have up to 4 MB."""
    from taut.lm.server import runner
    from taut.loading import open_in_transformers

    limits = max_streams, max_queue, cache_memory, idle_seconds
    settings = ServerSettings(
        folder, name, api_key, *limits, draft, lookup, kv, kv_budget, kv_policy, kv_store, threads, device
    )
    runner.serve(settings, open_in_transformers, host, port, note)
