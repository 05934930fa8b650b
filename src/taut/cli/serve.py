"""Define `taut serve`."""

from typing import Annotated

import typer

from taut.cli import options
from taut.cli.chat_options import CompressKeep, CompressPrompt
from taut.lm.server.settings import CACHE_MEMORY, PoolSettings, ServerSettings
from taut.report.terminal import note


def serve(
    folder: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            show_default=False,
            help="The models: stored names, folders, GGUF files or Hub names.  [default: every stored model]",
        ),
    ] = None,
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
    cache_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help=f"The most memory that a model's KV cache may use.  [default: {CACHE_MEMORY}, or with several models "
            "a quarter of --memory if that is less]",
        ),
    ] = None,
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
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most memory for all models and their KV caches. Idle models are unloaded to stay within it.  "
            "[default: 80% of the available memory, or no limit for one model]",
        ),
    ] = None,
    keep_alive: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Unload a model that has been idle this long, like 90s or 1h. -1 means never.  "
            "[default: 5m, or never for models that you name]",
        ),
    ] = None,
    log: Annotated[bool, typer.Option(help="Log each request to standard error, without its text.")] = True,
    compress_prompt: CompressPrompt = None,
    compress_keep: CompressKeep = None,
) -> None:
    """Serve models to a chat page, and to clients of the OpenAI, Anthropic and Ollama APIs.

    With no model, this serves the whole store, and loads each model when it is asked for. A request may have up to
    4 MB.
    """
    from taut.lm.server import runner
    from taut.loading import open_in_transformers

    only, several = (folder[0], ()) if folder and len(folder) == 1 else (None, tuple(folder or ()))
    limits = max_streams, max_queue, cache_memory, idle_seconds
    cache, compression = (kv, kv_budget, kv_policy, kv_store), (compress_prompt, compress_keep)
    settings = ServerSettings(only, name, api_key, *limits, draft, lookup, *cache, threads, device, *compression)
    runner.serve(settings, PoolSettings(several, memory, keep_alive), open_in_transformers, host, port, note, logs=log)
