"""The output appears whole or not at all, and nothing that the user had is lost."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import warnings
from functools import partial

import pytest
from tiny import edit_json

import taut
from taut.store import replacing
from taut.store.folder import CARD, MANIFEST, WEIGHTS, Manifest, describe_files, write_manifest
from taut.store.staging import check_file_destination, staged_file, staged_folder
from taut.store.text import read_object
from taut.store.workspace import remembered, workspace


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_destination_is_checked_before_the_model_is_opened(tmp_path):
    (tmp_path / "file").write_text("mine")
    for output, complaint in [("missing/out", "does not exist"), ("file", "it is a file"), (".", "not a taut model")]:
        with pytest.raises(taut.OutputError, match=complaint):
            taut.compress(tmp_path / "no model", tmp_path / output, force=True)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_source_is_never_the_output(original, copy):
    folder = copy(original)
    with pytest.raises(taut.OutputError, match="own folder"):
        taut.compress(folder, folder, force=True)


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.usefixtures("short_sampled_text")
def test_force_replaces_the_model_and_keeps_everything_else(original, compressed, copy, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(replacing, "try_swap", lambda *_: False)
    folder = copy(compressed)
    (folder / "notes").mkdir()
    (folder / "notes/config.json").write_text("mine")
    before = contents(folder)
    with pytest.raises(taut.OutputError, match="--force"):
        taut.compress(original, folder, recipe="q8")
    assert contents(folder) == before
    taut.compress(original, folder, recipe="q8", force=True)
    assert '"q8"' in (folder / "taut.json").read_text()
    assert (folder / "notes/config.json").read_text() == "mine"
    assert list(folder.parent.iterdir()) == [folder]
    taut.load(folder)


def test_too_little_space_is_reported_first(tmp_path):
    with (
        pytest.raises(taut.OutputError, match="MB free"),
        staged_folder(tmp_path / "a", force=False, needed_bytes=2**60),
    ):
        pytest.fail("the work started")


def test_a_folder_that_appears_meanwhile_is_left_alone(tmp_path):
    with pytest.raises(taut.OutputError), staged_folder(tmp_path / "a", force=True, needed_bytes=0):
        (tmp_path / "a").mkdir()
        (tmp_path / "a/thesis").write_text("mine")
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_two_runs_side_by_side_do_not_clear_each_other_away(tmp_path):
    with staged_folder(tmp_path / "a", force=False, needed_bytes=0) as first:
        (first / "part").write_text("a")
        with staged_folder(tmp_path / "b", force=False, needed_bytes=0) as second:
            (second / "part").write_text("b")
    assert sorted(contents(tmp_path).values()) == [b"a", b"b"]


def test_a_full_disk_leaves_the_old_model_and_the_finished_steps(original, compressed, copy):
    folder = copy(compressed)
    before = contents(folder)
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40000, 40000)); import taut.__main__"
    command = [sys.executable, "-B", "-c", limited, "compress", original, "-o", folder, "--force"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"Error: Cannot write {folder}: File too large")
    assert contents(folder) == before
    (saved,) = set(folder.parent.iterdir()) - {folder}
    assert f"resumes from {saved}" in result.stderr


@pytest.mark.parametrize("stage", ["Compressing", "Measuring"])
def test_a_kill_leaves_nothing_that_loads_and_the_next_run_tidies_up(original, compressed, copy, stage):
    folder = copy(compressed)
    before = contents(folder)
    script = """if True:
        import os, sys, taut
        def die(stage, share):
            if stage == sys.argv[3] and share > 0.3:
                os.kill(os.getpid(), 9)
        taut.compress(sys.argv[1], sys.argv[2], force=True, progress=die)
    """
    assert subprocess.run([sys.executable, "-c", script, original, folder, stage]).returncode == -signal.SIGKILL
    assert contents(folder) == before
    leftovers = set(folder.parent.iterdir()) - {folder}
    assert leftovers
    for leftover in leftovers:
        with pytest.raises(taut.ModelError):
            taut.load(leftover)
    taut.compress(original, folder, force=True)
    assert list(folder.parent.iterdir()) == [folder]
    assert (folder / "weights.safetensors").read_bytes() == (compressed / "weights.safetensors").read_bytes()


def write_model(folder, mark, **options):
    """A model of a few bytes, with a card, sealed and editable files, and a template in a subfolder."""
    sealed, editable = [WEIGHTS, "config.json", f"templates/{mark}.jinja"], ["generation_config.json"]
    with staged_folder(folder, needed_bytes=0, **({"force": True} | options)) as new:
        (new / "templates").mkdir()
        for name in (*sealed, *editable, CARD):
            (new / name).write_text(mark)
        write_manifest(new, Manifest(describe_files(new, sealed, editable), {"mark": mark}))
    return folder


def add_own_files(folder):
    """Returns what identifies each."""
    (folder / "runs/empty").mkdir(parents=True)
    for name in ("serve.log", "runs/config.json", "templates/mine.txt"):
        (folder / name).write_text("mine")
    (folder / "broken").symlink_to("nowhere")
    (folder / "outside").symlink_to(folder.parent)
    os.mkfifo(folder / "pipe")
    return inodes(folder, "serve.log", "runs/config.json", "templates/mine.txt", "broken", "outside", "pipe")


def inodes(folder, *names):
    return {name: (folder / name).lstat().st_ino for name in names}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def refuse_link(*_, **__):
    raise PermissionError


@pytest.fixture(params=["swaps", "renames", "has no links"])
def file_system(request, monkeypatch):
    if request.param != "swaps":
        monkeypatch.setattr(replacing, "try_swap", lambda *_: False)
    if request.param == "has no links":
        monkeypatch.setattr(os, "link", refuse_link)
    return request.param


@pytest.mark.parametrize("name", ["m[1]", "m" * 255])
def test_the_users_files_stay_the_same_files(tmp_path, file_system, name):
    folder = write_model(tmp_path / name, "old")
    own = add_own_files(folder) | (inodes(folder, "runs") if file_system == "swaps" else {})
    folder.chmod(0o700)
    (folder / "runs").chmod(0o500)
    with (folder / "serve.log").open("a") as log:
        write_model(folder, "new")
        log.write(" and more")
    assert (folder / "serve.log").read_text() == "mine and more"
    assert inodes(folder, *own) == own
    assert names_in(folder / "templates") == ["mine.txt", "new.jinja"]
    assert (folder / "runs/empty").is_dir()
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "runs")] == [0o700, 0o500]
    assert names_in(tmp_path) == [name]


def test_a_junction_is_moved_whole_and_never_entered(tmp_path, file_system, monkeypatch):
    # To pathlib, a junction of Windows looks like this folder. Taking files out of it would empty the one it leads to.
    monkeypatch.setattr(replacing, "is_link", lambda path: path.name == "junction")
    folder = write_model(tmp_path / "model", "old")
    (folder / "templates/junction").mkdir()
    (folder / "templates/junction/data").write_text("mine")
    own = inodes(folder, "templates/junction", "templates/junction/data")
    write_model(folder, "new")
    assert inodes(folder, *own) == own
    assert names_in(tmp_path) == ["model"]


def killed_at(step, work):
    """Runs `work` in a child that dies just before that change to the disk. Returns False if it finished first."""
    if not (child := os.fork()):
        steps = itertools.count()
        changes = {"os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir", "ctypes.dlsym"}
        sys.addaudithook(lambda event, _: event in changes and next(steps) == step and os._exit(9))
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.filterwarnings("ignore::taut.TautWarning", "ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_moment_of_a_replacement_loses_nothing(tmp_path, file_system):
    for step in itertools.count():
        (parent := tmp_path / str(step)).mkdir()
        own = add_own_files(folder := write_model(parent / "m", "old"))
        (folder / CARD).write_text("my card")
        was_killed = killed_at(step, partial(write_model, folder, "new"))
        if file_system == "swaps":
            assert inodes(folder, *own) == own
        with pytest.raises(taut.OutputError, match="already holds a model"):
            write_model(folder, "third", force=False)
        assert names_in(parent) == ["m"]
        assert inodes(folder, *own) == own
        (mark,) = {(folder / name).read_text() for name in (WEIGHTS, "config.json", "generation_config.json")}
        assert names_in(folder / "templates") == sorted(["mine.txt", f"{mark}.jinja"])
        cards = {path.name: path.read_text() for path in folder.glob("README*")}
        assert cards == ({CARD: "my card"} if mark == "old" else {CARD: "new", f"{CARD}.edited": "my card"})
        if not was_killed:
            break
    assert step > 15


@pytest.mark.parametrize("made_by", ["this release", "the first release"])
@pytest.mark.parametrize("name", [None, CARD, "generation_config.json", "config.json", "templates/old.jinja"])
@pytest.mark.parametrize("unsealed", [False, True])
def test_edited_files_are_named_and_kept(tmp_path, made_by, name, unsealed):
    folder = write_model(tmp_path / "m", "old")
    if made_by == "the first release":  # Its files have times of their own, and the card is the last.
        edit_json(folder / MANIFEST, "originals")
        for number, path in enumerate(sorted(folder.rglob("*"), reverse=True)):
            os.utime(path, (0, 1e9 + number / 10))
    if name:
        (folder / name).write_text("odd")
    if unsealed:
        files = read_object(folder / MANIFEST)["files"]
        edit_json(folder / MANIFEST, files=files | {"config.json": {}})
        os.utime(folder / MANIFEST, (0, (folder / MANIFEST).stat().st_mtime + 60))
    with warnings.catch_warnings(record=True, action="always") as said:
        write_model(folder, "new")
    # Nothing is left to show that a file whose checksum was taken out is unchanged.
    kept = {"config.json": b"old"} if unsealed and made_by == "this release" else {}
    kept |= {name: b"odd"} if name else {}
    assert [f"replaced: {', '.join(sorted(kept))}. " in str(each.message) for each in said] == [True] * bool(kept)
    assert {str(path): data for path, data in contents(folder).items() if data in (b"old", b"odd")} == (
        {f"{name}.edited": data for name, data in kept.items()}
    )


def test_an_edit_shows_in_a_copy_that_has_new_times(tmp_path):
    (write_model(tmp_path / "m", "old") / "generation_config.json").write_text("odd")
    shutil.copytree(tmp_path / "m", tmp_path / "copy", copy_function=shutil.copyfile)
    with pytest.warns(taut.TautWarning, match=r"replaced: generation_config\.json\. "):
        assert (write_model(tmp_path / "copy", "new") / "generation_config.json.edited").read_text() == "odd"


def test_a_plain_copy_is_not_taken_for_an_edit(tmp_path):
    shutil.copytree(write_model(tmp_path / "m", "old"), tmp_path / "copy", copy_function=shutil.copyfile)
    assert contents(write_model(tmp_path / "copy", "new")) == contents(write_model(tmp_path / "fresh", "new"))


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_old_models_licence_does_not_stay_beside_another(tmp_path, file_system, is_edited):
    with staged_folder(folder := tmp_path / "m", force=False, needed_bytes=0) as new:
        (new / "2_Dense").mkdir()
        for name in (WEIGHTS, "LICENSE", "2_Dense/config.json"):
            (new / name).write_text("old")
        write_manifest(new, Manifest(describe_files(new, [WEIGHTS], []), {}))
    if is_edited:
        (folder / "LICENSE").write_text("mine")
    expected = names_in(write_model(tmp_path / "fresh", "new")) + ["LICENSE"] * is_edited
    assert names_in(write_model(folder, "new")) == sorted(expected)
    assert names_in(tmp_path) == ["fresh", "m"]


def test_an_earlier_edit_is_not_overwritten_by_a_later_one(tmp_path):
    folder = write_model(tmp_path / "m", "old")
    for text in ("first", "second"):
        (folder / CARD).write_text(text)
        with pytest.warns(taut.TautWarning, match="README"):
            write_model(folder, "new")
    assert [path.read_text() for path in sorted(folder.glob("README*"))] == ["new", "first", "second"]


@pytest.mark.parametrize("content", ['{"architecture": "llama"}', '{"format": "taut"}', "[]", "", "a real one"])
def test_a_stray_taut_json_does_not_make_a_model(tmp_path, content):
    (project := tmp_path / "project").mkdir()
    real = (write_model(tmp_path / "m", "old") / MANIFEST).read_text()
    (project / MANIFEST).write_text(real if content == "a real one" else content)
    (project / "config.json").write_text("mine")
    before = contents(project)
    with pytest.raises(taut.OutputError, match="not a manifest"):
        write_model(project, "new")
    assert contents(project) == before


@pytest.mark.parametrize("damage", ["cut manifest", "newer version", "no weights", "cut weights"])
def test_a_damaged_or_newer_model_is_replaced(tmp_path, damage):
    folder = write_model(tmp_path / "m", "old")
    (folder / "notes").write_text("mine")
    if damage == "newer version":
        edit_json(folder / MANIFEST, version=99)
    elif damage == "no weights":
        (folder / WEIGHTS).unlink()
    else:
        os.truncate(*((folder / MANIFEST, 40) if damage == "cut manifest" else (folder / WEIGHTS, 1)))
    write_model(folder, "new")
    assert [(folder / name).read_text() for name in (WEIGHTS, CARD, "notes")] == ["new", "new", "mine"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_what_killed_runs_left_goes_and_what_live_ones_hold_stays(tmp_path):
    def write(name):
        with staged_file(tmp_path / name) as file:
            file.write_text(name)

    with staged_file(tmp_path / "live") as file, staged_folder(tmp_path / "empty", force=False, needed_bytes=0) as new:
        file.write_text("live")
        with workspace(tmp_path / "busy", "key") as work:
            live = set(tmp_path.iterdir())
            assert killed_at(1, partial(write, "a"))
            assert set(tmp_path.iterdir()) > live
            (tmp_path / ".taut-partial-0123456789abcdef").mkdir()
            (tmp_path / ".taut-partial-01234567-b").write_text("from the first release")
            (tmp_path / ".taut-partial-01234567-c").write_text("still being written by the first release")
            write("b")
            left = {path.name for path in set(tmp_path.iterdir()) - live}
            assert left == {"b", ".taut-partial-01234567-c"}
            write_model(tmp_path / "busy", "new")
            assert work.is_dir() and new.is_dir()
    assert (tmp_path / "live").read_text() == "live"


def test_finishing_an_output_removes_the_saved_work_for_it_alone(tmp_path):
    for name in ("a", "b"):
        with pytest.raises(KeyboardInterrupt), workspace(tmp_path / name, "key") as work:
            remembered(work / "result.json", lambda: 1)
            raise KeyboardInterrupt
    write_model(tmp_path / "a", "new")
    assert [*tmp_path.glob(".*")] == [work.parent]
    with workspace(tmp_path / "b", "key") as work:
        assert remembered(work / "result.json", pytest.fail) == 1


def test_a_replaced_file_keeps_its_permissions_and_is_never_an_input(tmp_path):
    (file := tmp_path / "page").touch(mode=0o600)
    with staged_file(file) as new:
        new.write_text("new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)
    with pytest.raises(taut.OutputError, match="also an input"):
        check_file_destination(file, force=True, inputs=[None, file])


@pytest.mark.parametrize("work_is_older", [True, False])
def test_a_refused_run_removes_only_saved_work_that_the_model_supersedes(tmp_path, work_is_older):
    with pytest.raises(KeyboardInterrupt), workspace(tmp_path / "m", "key") as work:
        remembered(work / "result.json", lambda: 1)
        folder = write_model(tmp_path / "m", "old")
        raise KeyboardInterrupt
    if not work_is_older:
        os.utime(work / "result.json", (0, (folder / MANIFEST).stat().st_ctime + 1))
    with pytest.raises(taut.OutputError, match="already holds a model"):
        write_model(folder, "new", force=False)
    assert work.exists() != work_is_older
