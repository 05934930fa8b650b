"""Compiling the pair style against the user's LAMMPS: once, however many ranks start together."""

import contextlib
import datetime
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from taut.errors import TautError

PLUGIN = "tautplugin.so"  # LAMMPS loads every file in its plugin path whose name ends in plugin.so.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
# LAMMPS's headers name these types, but the pair style reaches no member whose place depends on them.
_MPI_TYPES = "#pragma once\ntypedef int MPI_Comm, MPI_Request, MPI_Datatype;\n"


@dataclass(frozen=True)
class Lammps:
    headers: Path
    version: str  # As LAMMPS prints it: "22 Jul 2025".


def installed_lammps() -> Lammps:
    """The one from PyPI, found without importing it."""
    try:
        package = importlib.metadata.distribution("lammps")
        date = datetime.date(*map(int, package.version.split(".")[:3]))
    except (importlib.metadata.PackageNotFoundError, TypeError, ValueError):
        raise TautError(
            "LAMMPS is not installed in this Python. "
            "Run `pip install 'taut[lammps]'`, or name yours with --lmp and --headers."
        ) from None
    return Lammps(
        Path(str(package.locate_file("lammps/include/lammps"))), f"{date.day} {_MONTHS[date.month - 1]} {date.year}"
    )


def folder_for_lammps() -> str:
    """The `lammps.plugins` entry point. An exception here would stop LAMMPS for those who never asked for taut."""
    try:
        return str(build(installed_lammps()).parent)
    except Exception as problem:
        print(f"pair_style taut is not available. {problem}", file=sys.stderr)
        return str(Path(__file__).parent)  # It holds no plugin.


def build(lammps: Lammps, *, again: bool = False) -> Path:
    """Returns the plugin, from the cache if it is there."""
    if not (lammps.headers / "pair.h").is_file():
        raise TautError(f"{lammps.headers} has no pair.h. Give the folder of LAMMPS's C++ headers, or its src folder.")
    native = importlib.util.find_spec("taut.kernels._native")
    assert native and native.origin
    shipped = Path(native.origin).parent
    settings = "".join(
        f'constexpr char {name}[] = "{_escaped(value)}";\n'
        for name, value in {"kPython": sys.executable, "kLammpsVersion": lammps.version}.items()
    )
    key = hashlib.sha256(repr((settings, shipped, lammps.headers.resolve())).encode())
    for source in [shipped / "pair_taut.cpp", shipped / "interface.h", *sorted(lammps.headers.glob("*.h"))]:
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    plugin = cache.absolute() / "taut" / f"lammps-{key.hexdigest()[:16]}" / PLUGIN
    if plugin.exists() and not again:
        return plugin
    try:
        plugin.parent.mkdir(parents=True, exist_ok=True)
        with (plugin.parent / "lock").open("w") as lock:
            with contextlib.suppress(OSError):  # Without locks each rank compiles, and the renames still cannot clash.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if again or not plugin.exists():
                _compile(lammps, shipped, settings, plugin)
    except OSError as problem:
        raise TautError(
            f"Cannot write {plugin.parent}: {problem.strerror}. Set XDG_CACHE_HOME to a folder that you may write."
        ) from None
    return plugin


def _escaped(text: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(text))


def _compile(lammps: Lammps, shipped: Path, settings: str, plugin: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory(dir=plugin.parent) as name:
        work = Path(name)
        (work / "mpi.h").write_text(_MPI_TYPES)
        (work / "taut_build.h").write_text(settings)
        command = [*compiler, "-std=c++17", "-O2", "-fPIC", "-shared", "-DLAMMPS_SMALLBIG", "-o", work / "built"]
        command += ["-I", work, "-iquote", lammps.headers, shipped / "pair_taut.cpp"]
        command += ["-L", shipped, "-ltaut_potential", "-Xlinker", "-rpath", "-Xlinker", shipped]
        command += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        advice = "then run `taut potential lammps`"
        try:
            result = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True)
        except OSError as problem:
            raise TautError(
                f"Cannot run the C++ compiler {compiler[0]}: {problem.strerror}. Install one or set CXX, {advice}."
            ) from None
        if result.returncode:
            lines = result.stderr.decode(errors="replace").splitlines() or ["no message"]
            first = next((line for line in lines if "error" in line), lines[0])
            raise TautError(
                f"{compiler[0]} could not compile the pair style against {lammps.headers} ({first.strip()}). "
                f"Check that these are the headers of LAMMPS {lammps.version}, {advice}."
            )
        (work / "built").replace(plugin)
