"""Run the command line on Linux under the rules that Windows has for files that are open or mapped.

Wine does not enforce all of them, so this is how a change that would fail on Windows is found without Windows.
"""

import errno
import gc
import os
import runpy
import sys
from pathlib import Path

import psutil


def held_files(*, also_open):
    gc.collect()  # On Windows, taut collects before it gives up.
    process = psutil.Process()
    return [Path(each.path) for each in process.memory_maps() + (process.open_files() if also_open else [])]


def enforce(event, arguments):
    if event == "os.rename":  # Neither a file, nor any file in a folder, may be held.
        paths, also_open = [Path(os.fsdecode(name)).absolute() for name in arguments[:2]], True
    elif event == "os.remove":  # A file that is only open may have come from `open_removable`.
        name, folder = arguments
        paths, also_open = (
            [Path(Path(f"/proc/self/fd/{folder}").readlink() if folder >= 0 else Path.cwd(), name)],
            False,
        )
        if paths[0].is_dir():
            return
    else:
        return
    for held in held_files(also_open=also_open):
        if any(held.is_relative_to(path) for path in paths):
            raise PermissionError(errno.EACCES, f"{held} is in use")


if __name__ == "__main__":
    sys.addaudithook(enforce)
    runpy.run_module("taut", run_name="__main__", alter_sys=True)
