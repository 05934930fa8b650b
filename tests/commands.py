"""Run the command line as a user does, in a process of its own.

Importing libraries takes most of a short command's time, so each process is forked from fork_server.py, which has
imported them. A test of start-up itself, or one that talks to the running process, uses `subprocess`. So do
all tests on Windows, which cannot fork, and on macOS, whose libraries do not survive a fork.
"""

import atexit
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path


@functools.cache
def _fork_server():
    ours, theirs = multiprocessing.Pipe()
    line = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), str(theirs.fileno())]
    with theirs:
        server = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[theirs.fileno()])
    atexit.register(server.communicate)
    atexit.register(ours.close)  # This runs first, and ends the server.
    return ours


def command(*arguments, given=""):
    """Run `taut` with `given` on its standard input. Return its exit status, output and errors."""
    if sys.platform != "linux":
        line = [sys.executable, "-P", "-m", "taut", *map(str, arguments)]
        done = subprocess.run(line, input=given.encode(errors="surrogateescape"), capture_output=True, timeout=240)
        return done.returncode, *(text.decode().replace(os.linesep, "\n") for text in (done.stdout, done.stderr))
    with tempfile.NamedTemporaryFile() as printed, tempfile.NamedTemporaryFile() as errors:
        request = [*map(str, arguments)], os.fsencode(given), printed.name, errors.name, Path.cwd(), dict(os.environ)
        _fork_server().send(request)
        return _fork_server().recv(), printed.read().decode(), errors.read().decode()


def output(*arguments, given=""):
    status, printed, errors = command(*arguments, given=given)
    assert status == 0, errors
    return printed
