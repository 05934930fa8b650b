"""Compile the pair style against the user's LAMMPS. It is compiled once, however many ranks start together."""

import contextlib
import datetime
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from taut.errors import TautError
from taut.system import libraries
from taut.system.files import lock, user_cache_folder
from taut.system.memory import map_file

PLUGIN = "tautplugin.so"  # LAMMPS loads every file in its plugin path whose name ends in plugin.so.
_TAKES_A_STRING = b"_ZN9LAMMPS_NS5Error7warningERK"
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
# LAMMPS's headers name these types, but the pair style reaches no member whose place depends on them.
_MPI_TYPES = "#pragma once\ntypedef int MPI_Comm, MPI_Request, MPI_Datatype;\n"


@dataclass(frozen=True)
class Lammps:
    headers: Path
    version: str  # LAMMPS prints it in this form: "22 Jul 2025".
    old_abi: bool = False  # True if it uses libstdc++'s string ABI from before C++11. A plugin must match.


def check_supported() -> None:
    if not libraries.CAN_LINK_PLUGINS:
        raise TautError(
            "The LAMMPS plugin cannot be built on Windows. Run LAMMPS and taut under WSL, or use `taut potential md`."
        )


def installed_lammps() -> Lammps:
    """Find the LAMMPS that was installed with pip, without importing it."""
    check_supported()
    try:
        package = importlib.metadata.distribution("lammps")
        date = datetime.date(*map(int, package.version.split(".")[:3]))
    except (importlib.metadata.PackageNotFoundError, TypeError, ValueError):
        raise TautError(
            "LAMMPS is not installed in this Python. "
            "Run `pip install 'taut[lammps]'`, or name yours with --lmp and --headers."
        ) from None
    folder, version = Path(str(package.locate_file("lammps"))), f"{date.day} {_MONTHS[date.month - 1]} {date.year}"
    return Lammps(folder / "include/lammps", version, _has_old_abi(folder / libraries.file_name("lammps")))


def _has_old_abi(library: Path) -> bool:
    """Detect the old ABI from a mangled function name, in which the old std::string is spelled Ss."""
    try:
        with library.open("rb") as file, map_file(file.fileno()) as data:
            start = data.rfind(_TAKES_A_STRING)
            return start >= 0 and data[start : start + len(_TAKES_A_STRING) + 2].endswith(b"Ss")
    except (OSError, ValueError):
        return False


def folder_for_lammps() -> str:
    """Return the plugin's folder. This is the `lammps.plugins` entry point, which `import lammps` calls.

    It must not raise, or LAMMPS would stop for people who never asked for taut.
    """
    try:
        if Path(sys.argv[0]).name != "lmp":  # That script only starts another program, which finds MPI.
            libraries.preload("mpi", 12, "mpich")  # LAMMPS's Python module cannot find it in that package.
        return str(build(installed_lammps()).parent)
    except Exception as problem:
        print(f"pair_style taut is not available. {problem}", file=sys.stderr)
        return str(Path(__file__).parent)  # It holds no plugin.


def build(lammps: Lammps, *, again: bool = False) -> Path:
    """Return the compiled plugin, from the cache if it is there."""
    if not (lammps.headers / "pair.h").is_file():
        raise TautError(f"{lammps.headers} has no pair.h. Give the folder of LAMMPS's C++ headers, or its src folder.")
    native = importlib.util.find_spec("taut.kernels._native")
    assert native and native.origin
    shipped = Path(native.origin).parent
    settings = "".join(
        f'constexpr char {name}[] = "{_escaped(value)}";\n'
        for name, value in {"kPython": sys.executable, "kLammpsVersion": lammps.version}.items()
    )
    key = hashlib.sha256(repr((settings, shipped, lammps.headers.resolve(), lammps.old_abi)).encode())
    for source in [shipped / "pair_taut.cpp", *sorted(shipped.glob("*.h")), *sorted(lammps.headers.glob("*.h"))]:
        key.update(source.read_bytes())
    plugin = user_cache_folder() / f"lammps-{key.hexdigest()[:16]}" / PLUGIN
    if plugin.exists() and not again:
        return plugin
    try:
        plugin.parent.mkdir(parents=True, exist_ok=True)
        with (plugin.parent / "lock").open("wb") as lock_file:
            with contextlib.suppress(OSError):  # Without locks each rank compiles, and the renames still cannot clash.
                lock(lock_file.fileno())
                for leftover in plugin.parent.glob("tmp*"):  # A killed compilation left these.
                    shutil.rmtree(leftover)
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
    with tempfile.TemporaryDirectory(prefix="tmp", dir=plugin.parent) as name:
        work = Path(name)
        (work / "mpi.h").write_text(_MPI_TYPES, encoding="utf-8", newline="\n")
        (work / "taut_build.h").write_text(settings, encoding="utf-8", newline="\n")
        command = [*compiler, "-std=c++17", "-O2", "-DLAMMPS_SMALLBIG", "-o", work / "built"]
        command += ["-I", work, "-iquote", lammps.headers, shipped / "pair_taut.cpp"]
        command += libraries.plugin_flags(shipped, "taut_potential")
        command += ["-D_GLIBCXX_USE_CXX11_ABI=0"] if lammps.old_abi else []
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
            if missing := re.search(r"error: '?([\w/]+\.h(pp)?)(: No such file|' file not found)", first):
                raise TautError(
                    f"The LAMMPS headers in {lammps.headers} are incomplete: they lack {missing[1]}. Run `pip install "
                    "'lammps[mpi]>=2025.7.22.4,<2025.7.23'`, or give the src folder of your LAMMPS to "
                    "`taut potential lammps --headers`."
                )
            raise TautError(
                f"{compiler[0]} could not compile the pair style against {lammps.headers} ({first.strip()}). "
                f"Check that these are the headers of LAMMPS {lammps.version}, {advice}."
            )
        (work / "built").replace(plugin)
