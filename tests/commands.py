"""Running the command line as a user does."""

import subprocess
import sys


def command(*arguments, given=""):
    line = [sys.executable, "-m", "taut", *map(str, arguments)]
    result = subprocess.run(line, input=given.encode(), capture_output=True, timeout=120)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def output(*arguments, given=""):
    status, printed, errors = command(*arguments, given=given)
    assert status == 0, errors
    return printed
