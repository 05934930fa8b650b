"""What the rest of taut relies on, and so what every port of taut.system must do."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

from taut.kernels.arena import HostArena
from taut.system import files, machine, memory, streams
from taut.system.process import shell_command, succeeds_within_limits

ON_WINDOWS = sys.platform == "win32"


def python(code, *arguments, **options):
    line = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, **options)


def test_a_folder_stays_locked_until_its_descriptor_is_closed(tmp_path):
    with files.opened(tmp_path) as second:
        with files.opened(tmp_path) as first:
            files.lock(first)
            assert files.try_lock(second) is False
        assert files.try_lock(second) is True


def test_a_lock_follows_its_folder_through_a_renaming_and_ends_with_its_process(tmp_path):
    (tmp_path / "before").mkdir()
    holder = """
        import os, pathlib, sys
        from taut.system import files
        folder = pathlib.Path(sys.argv[1])
        files.lock(files.open_descriptor(folder))
        files.rename_folder(folder, folder.with_name("after"))
        print(flush=True)
        sys.stdin.read()
        os._exit(1)
    """
    with python(holder, tmp_path / "before", stdin=subprocess.PIPE) as child:
        assert child.stdout.readline()
        with files.opened(tmp_path / "after") as descriptor:
            assert files.try_lock(descriptor) is False
            child.stdin.close()
            files.lock(descriptor)


def test_a_locked_file_can_be_read_truncated_flushed_and_removed(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b"one\ntwo\n")
    with files.open_removable(path) as first:
        assert files.try_lock(first.fileno()) is True
        with files.open_removable(path) as second:
            assert files.try_lock(second.fileno()) is False
        first.truncate(4)
        first.write(b"three\n")
        with path.open("rb") as reader:
            files.flush_to_disk(reader.fileno())
            assert reader.read() == b"one\nthree\n"
        path.unlink()
    assert not path.exists()


def test_a_mapped_file_is_in_use_only_where_it_cannot_be_removed(tmp_path):
    (path := tmp_path / "folder/file").parent.mkdir()
    path.write_bytes(b"x")
    with path.open("rb") as file:
        cycle = [memory.map_file(file.fileno())]
    assert files.files_in_use([path, tmp_path / "missing"]) == [path] * ON_WINDOWS
    cycle.append(cycle)
    del cycle  # Only garbage holds the map now.
    files.remove_folder(path.parent)
    assert not path.parent.exists()


def test_a_linked_folder_shows_its_files_and_is_removed_without_them(tmp_path):
    for name in ("model/inner", "overlay"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "model/inner/file").write_bytes(b"x")
    files.link_or_copy(tmp_path / "model", tmp_path / "overlay/link")
    assert (tmp_path / "overlay/link/inner/file").read_bytes() == b"x"
    files.remove_folder(tmp_path / "overlay")
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["model", "inner", "file"]


def test_the_time_of_a_change_is_comparable_with_the_modification_time(tmp_path):
    (tmp_path / "file").write_bytes(b"x")
    assert abs(files.status_changed_ns(tmp_path / "file") - (tmp_path / "file").stat().st_mtime_ns) < 60e9


def test_a_link_is_never_opened_in_place_of_its_folder(tmp_path):
    (tmp_path / "folder").mkdir()
    files.link_or_copy(tmp_path / "folder", tmp_path / "link")
    if ON_WINDOWS and not (tmp_path / "link").is_symlink():
        pytest.skip("this user may not make symbolic links")
    with pytest.raises(OSError):
        files.open_descriptor(tmp_path / "link")


def test_a_link_that_any_user_may_make_is_told_from_its_folder(tmp_path):
    folder, link = tmp_path / "folder", tmp_path / "link"
    folder.mkdir()
    if ON_WINDOWS:
        subprocess.run(["cmd", "/c", "mklink", "/J", link, folder], check=False)
        if not link.exists():
            pytest.skip("this file system has no junctions")
    else:
        link.symlink_to(folder)
    assert [files.is_link(path) for path in (link, folder, tmp_path / "missing")] == [True, False, False]


@pytest.mark.skipif(ON_WINDOWS, reason="needs fcntl")
def test_macos_is_asked_to_flush_the_drive_too_and_may_refuse(tmp_path, monkeypatch):
    requests = []

    def refuse(descriptor, request):
        requests.append(request)
        raise OSError

    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", refuse)
    monkeypatch.setattr("taut.system.posix_files.sys", SimpleNamespace(platform="darwin"))
    with files.opened(tmp_path) as descriptor:
        files.flush_to_disk(descriptor)
    assert requests == [51]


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


@pytest.mark.parametrize("can_resize", [True, False])
def test_an_arena_keeps_its_contents_as_it_grows(monkeypatch, can_resize):
    if not can_resize:  # As on macOS, where Python 3.15 has no mmap.resize.
        monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="darwin"))
        monkeypatch.setattr("taut.kernels.arena.allocate", bytearray)
    arena, data = HostArena(), np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    arena.grow(len(data), 0)
    arena.write(0, data)
    arena.grow(16 * len(data), len(data))
    arena.write(15 * len(data), data)
    assert np.array_equal(arena.read(0, len(data)), data)


def test_a_mapped_file_reads_the_same_after_it_is_paged_out(tmp_path):
    (tmp_path / "file").write_bytes(b"x" * 10_000)
    with (tmp_path / "file").open("rb") as file:
        mapped = memory.map_file(file.fileno())
    memory.page_out(mapped)
    assert mapped[:] == b"x" * 10_000


@pytest.mark.parametrize(
    ("code", "seconds", "succeeds"),
    [
        ("assert input() == 'g\\xeeven'", 60, True),
        ("import time; held = b'x' * 400_000_000; time.sleep(20)", 60, False),
        ("import time; time.sleep(60)", 0.1, False),
    ],
)
def test_a_child_is_held_to_its_limits(code, seconds, succeeds):
    assert succeeds_within_limits(code, "gîven".encode(), seconds=seconds, memory_bytes=200_000_000) == succeeds


def test_the_machine_has_cores_and_memory():
    assert 1 <= machine.usable_cores() <= os.cpu_count()
    assert 1 << 26 < machine.available_memory() < 1 << 48


def test_a_pipe_is_readable_once_it_has_data_or_is_closed():
    reading, writing = os.pipe()
    assert streams.is_pipe(reading) and not streams.wait_until_readable(reading, 0.02)
    os.write(writing, b"x")
    assert streams.wait_until_readable(reading, 60) and os.read(reading, 1)
    os.close(writing)
    assert streams.wait_until_readable(reading, 60)
    os.close(reading)


def test_the_null_device_is_no_terminal():
    with open(os.devnull, encoding="utf-8") as nothing:  # noqa: PTH123
        assert not streams.is_terminal(nothing)


def test_pipes_carry_utf8():
    code = """
        from taut.system.streams import prepare_standard_streams
        prepare_standard_streams()
        print(input().upper())
    """
    with python(code, stdin=subprocess.PIPE) as child:
        assert child.communicate("żółw\n".encode())[0].strip().decode() == "ŻÓŁW"


def test_a_command_is_quoted_for_the_shell():
    code = "import sys; print(sys.argv[1:])"
    line = shell_command(sys.executable, "-c", code, "my models", "a&b", "t4")
    assert subprocess.check_output(line, shell=True).strip() == b"['my models', 'a&b', 't4']"


@pytest.mark.parametrize(("afterwards", "status"), [("", 130), ("_native.end_after(0, 0)", 0)])
def test_the_watchdog_ends_a_process_that_ignores_a_signal_unless_it_is_called_off(afterwards, status):
    code = f"""
        import signal, time
        from taut.kernels import _native
        from taut.system.process import CTRL_C, signal_self
        signal.signal(CTRL_C, lambda *_: print("handled", flush=True))
        _native.watch_signal(CTRL_C, 1000)
        signal_self(CTRL_C)
        _native.end_after(0, 0)
        signal_self(CTRL_C)  # The watchdog must outlast a signal.
        {afterwards}
        time.sleep({60 if status else 1.2})
    """
    with python(code) as child:
        assert child.communicate()[0].split() == [b"handled"] * 2
    assert child.returncode == status
