"""Import the libraries once, then fork a process for each command that commands.py sends.

Each child runs `python -m taut` and exits through the interpreter's normal shutdown. Of taut, only what every command
imports is loaded here, so a command still has to import the rest. PyTorch is left out, since few commands use it.
"""

import gc
import importlib
import os
import runpy
import signal
import sys
from multiprocessing.connection import Connection

import numpy as np
import typer.main

from taut.cli.app import app

PRELOADED = ["ase.build", "ase.io", "numpy.ma", "rich.progress", "scipy.linalg", "tokenizers"]
TIMEOUT_SECONDS = 240


def wait_to_be_forked(connection):
    """Return a request, in the child that is to run it. The server reports each exit status, and never returns."""
    while True:
        try:
            request = connection.recv()
        except EOFError:
            sys.exit()
        if not (child := os.fork()):
            connection.close()
            return request
        connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def run(arguments, given, output_path, errors_path, folder, environment):
    signal.alarm(TIMEOUT_SECONDS)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    assert os.write(writing, given) == len(given), "the input does not fit in a pipe"
    os.close(writing)
    for stream, opened in enumerate([reading, os.open(output_path, os.O_WRONLY), os.open(errors_path, os.O_WRONLY)]):
        os.dup2(opened, stream)
        os.close(opened)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    np.random.seed()  # Children that shared a state would hide a missing seed.
    sys.argv[1:] = arguments
    runpy.run_module("taut", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    typer.main.get_command(app)  # This imports pydantic.
    gc.freeze()  # A collection in a child would otherwise copy every page that holds an object.
    run(*wait_to_be_forked(Connection(int(sys.argv[1]))))
