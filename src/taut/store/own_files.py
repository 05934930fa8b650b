"""List and verify the files that belong to a taut folder, for copying or publishing it."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from taut.store.folder import CARD, DRAFT_HEAD, MANIFEST, TOWERS, WEIGHTS, open_tensor_files, read_manifest
from taut.store.hub_listing import file_sizes
from taut.store.module_folder import CARRIED_PATTERNS
from taut.store.text import read_object
from taut.store.written_files import WrittenFiles

LICENCE_PREFIXES = ("LICENSE", "LICENCE", "NOTICE")


def own_files(folder: Path, among: Iterable[str] | None = None) -> list[str]:
    """Return what taut wrote in the folder, with the card and any licence. The owner's other files are left out.

    `among` lists the files of a folder on the Hub, of which only the manifest need be here.
    """
    written = {MANIFEST, CARD, *WrittenFiles(folder).names}
    patterns = [f"{prefix}*" for prefix in LICENCE_PREFIXES]
    if "originals" not in read_object(folder / MANIFEST):  # The first release did not list every file that it wrote.
        patterns += CARRIED_PATTERNS

    def matches(path: PurePosixPath) -> bool:
        return any(PurePosixPath("/", path).match(f"/{pattern}") for pattern in patterns)

    names = file_sizes(folder) if among is None else among
    return sorted(name for name in names if name in written or matches(PurePosixPath(name)))


def verify_folder(folder: Path) -> None:
    """Check every file against the manifest, including those that loading checks only when it needs them."""
    manifest = read_manifest(folder)
    open_tensor_files(folder, manifest, [name for name in (WEIGHTS, TOWERS, DRAFT_HEAD) if name in manifest.files])
