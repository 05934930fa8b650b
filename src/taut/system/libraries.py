"""Name, load and link shared libraries. A `name` here has no prefix or suffix: "mpi" stands for libmpi.so."""

import contextlib
import ctypes
import sys
from pathlib import Path

# A library on Windows cannot leave symbols for its host program to supply, as a plugin of LAMMPS must.
CAN_LINK_PLUGINS = sys.platform != "win32"


def file_name(name: str) -> str:
    return f"lib{name}" + {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")


def function_address(folder: Path, name: str, function: str) -> int:
    """Return the address of a function in a library of `folder`, or in one that it loads. Return 0 if there is none."""
    for library in folder.glob(f"lib{name}.*"):
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(getattr(ctypes.CDLL(str(library)), function), ctypes.c_void_p).value or 0
    return 0


def preload(name: str, version: int, package: str) -> None:
    """Load a library if it can be found, so that other libraries that need it will load.

    One that the user's environment provides comes first, and then the copy in the Python package.
    """
    if sys.platform != "linux":
        return
    import importlib.metadata

    wanted = f"{file_name(name)}.{version}"
    try:
        ctypes.CDLL(wanted)
    except OSError:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, OSError, StopIteration):
            files = importlib.metadata.files(package) or []
            ctypes.CDLL(str(next(file for file in files if file.name == wanted).locate()))


def plugin_flags(folder: Path, name: str) -> list[str]:
    """Return the compiler flags for a plugin that links to a library in `folder`, and calls into its host program."""
    flags = ["-fPIC", "-shared", "-L", str(folder), f"-l{name}", "-Xlinker", "-rpath", "-Xlinker", str(folder)]
    return flags + (["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])
