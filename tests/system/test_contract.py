"""What the rest of taut relies on, and so what every port of taut.system must do."""

import pytest

from taut.system import files, memory
from taut.system.process import succeeds_within_limits


def test_a_folder_stays_locked_until_its_descriptor_is_closed(tmp_path):
    with files.opened(tmp_path) as second:
        with files.opened(tmp_path) as first:
            files.lock(first)
            assert files.try_lock(second) is False
        assert files.try_lock(second) is True


def test_a_link_is_never_opened_in_place_of_its_folder(tmp_path):
    files.symbolic_link(tmp_path, tmp_path / "link")
    with pytest.raises(OSError):
        files.open_descriptor(tmp_path / "link")


def test_a_folder_is_renamed_over_an_empty_one_only(tmp_path):
    for name in ("new/inner", "full/inner", "empty"):
        (tmp_path / name).mkdir(parents=True)
    with pytest.raises(OSError):
        files.rename_folder(tmp_path / "new", tmp_path / "full")
    files.rename_folder(tmp_path / "new", tmp_path / "empty")
    assert (tmp_path / "empty/inner").exists()


def test_discarding_memory_spares_the_bytes_outside_the_range():
    size = 1 << 20
    block = memory.allocate(size)
    block[:] = b"x" * size
    memory.discard(block, 100, size - 100)
    assert block[:100] == block[-100:] == b"x" * 100


def test_a_mapped_file_reads_the_same_after_it_is_paged_out(tmp_path):
    (tmp_path / "file").write_bytes(b"x" * 10_000)
    with (tmp_path / "file").open("rb") as file:
        mapped = memory.map_file(file.fileno())
    memory.page_out(mapped)
    assert mapped[:] == b"x" * 10_000


@pytest.mark.parametrize(
    ("code", "seconds", "succeeds"),
    [
        ("assert input() == 'given'", 60, True),
        ("bytearray(400_000_000)", 60, False),
        ("import time; time.sleep(60)", 0.1, False),
    ],
)
def test_a_child_is_held_to_its_limits(code, seconds, succeeds):
    assert succeeds_within_limits(code, b"given", seconds=seconds, memory_bytes=200_000_000) == succeeds
