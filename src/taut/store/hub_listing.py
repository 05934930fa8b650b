"""Learn what a repository on the Hugging Face Hub holds, without downloading its weights."""

import time
from dataclasses import dataclass
from pathlib import Path

from taut.errors import ModelError
from taut.store import hub

_SAMPLE_BYTES, _SAMPLE_SECONDS = 32_000_000, 2.0


@dataclass(frozen=True)
class Listing:
    """The files of one commit."""

    repository: str
    commit: str
    sizes: dict[str, int]
    is_online: bool = True  # Otherwise the Hub did not answer, and these are the files that were downloaded before.

    def cached(self, file: str, cache: Path | None = None) -> Path | None:
        """Return the file's path in `cache`, or by default in the user's own Hugging Face cache, if it is there."""
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, file, cache, self.commit)
        return Path(found) if isinstance(found, str) else None

    def shapes(self, file: str) -> dict[str, list[int]]:
        """Return the shape of each tensor in a safetensors file, from its header alone."""
        from huggingface_hub import parse_safetensors_file_metadata as parse

        header = hub.ask_hub(self.repository, lambda: parse(self.repository, file, revision=self.commit))
        return {name: tensor.shape for name, tensor in header.tensors.items()}

    def download_rate(self, file: str) -> float:
        """Return the bytes per second at which the start of a file arrives. A gated model is refused here."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        def sample() -> float:
            url = hf_hub_url(self.repository, file, revision=self.commit)
            headers = build_hf_headers() | {"range": f"bytes=0-{_SAMPLE_BYTES - 1}"}
            with get_session().stream("GET", url, headers=headers, timeout=60) as response:
                hf_raise_for_status(response)
                start, count = time.perf_counter(), 1
                for block in response.iter_bytes():
                    count += len(block)
                    if count >= _SAMPLE_BYTES or time.perf_counter() - start > _SAMPLE_SECONDS:
                        break
                return count / max(time.perf_counter() - start, 1e-6)

        return hub.ask_hub(self.repository, sample)


def list_repository(name: str) -> Listing:
    """List NAME[@REVISION]. If the Hub does not answer, list what was downloaded before."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    repository, _, revision = name.partition("@")

    def request() -> Listing:
        commit = str(HfApi().repo_info(repository, revision=revision or None).sha)
        entries = HfApi().list_repo_tree(repository, revision=commit, recursive=True)
        return Listing(repository, commit, {own.path: own.size for own in entries if isinstance(own, RepoFile)})

    try:
        return hub.ask_hub(name, request)
    except ModelError:
        if not (snapshot := hub.downloaded(name)):
            raise
        return Listing(repository, snapshot.name, file_sizes(snapshot), is_online=False)


def file_sizes(folder: Path) -> dict[str, int]:
    """Return the size of each file in a model's folder and in the folders directly inside it."""
    paths = (*folder.glob("*"), *folder.glob("*/*"))
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}
