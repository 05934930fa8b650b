"""Stand in for Cpu by sending records to tests/native/replay.cpp, which runs under qemu-user, Wine or a sanitizer."""

import subprocess
from pathlib import Path

from taut.kernels import _native
from taut.kernels.arena import HostArena
from taut.kernels.program import Record, serialize
from taut.store.dtypes import raw_bytes

BUILD = Path(__file__).parents[1] / "build"
_ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
# Each name has an emulator, the program that `make test-emulated` builds, and the tier that must be chosen.
EMULATED = {
    "alder-lake": ([], "python/replay_vnni", "avxvnni"),
    "haswell": (["qemu-x86_64", "-cpu", "Haswell"], "python/replay", "avx2"),
    "nehalem": (["qemu-x86_64", "-cpu", "Nehalem"], "python/replay", "portable"),
    "armv8.6": ([*_ARM, "max,sve=off,pauth=off"], "aarch64/replay", "i8mm"),
    "neoverse-n1": ([*_ARM, "neoverse-n1"], "aarch64/replay", "neon"),
    "cortex-a53": ([*_ARM, "cortex-a53"], "aarch64/replay", "portable"),
}
# On these, a potential runs the libraries of the tier below, so its tests are not repeated.
ONLY_ADD_INT8 = ("alder-lake", "armv8.6")


class EmulatedCpu:
    threads, is_gpu = 2, False

    @classmethod
    def named(cls, name):
        """Start one of EMULATED, wine:TIER for `make test-wine`, or a SANITIZER:TIER for `make test-sanitized`."""
        if name.startswith("wine:"):
            tier = name.removeprefix("wine:")
            return cls(["wine", BUILD / "windows/replay.exe", f"Z:{BUILD}/windows", tier], tier)
        if name not in EMULATED:
            sanitizer, tier = name.split(":")
            # The thread sanitizer of GCC 12 needs addresses that are not randomized.
            return cls(["setarch", "-R", BUILD / sanitizer / "replay", BUILD / sanitizer, tier], tier)
        emulator, program, tier = EMULATED[name]
        tiers = Path(_native.__file__).parent if program.startswith("python/") else (BUILD / program).parent
        return cls([*emulator, BUILD / program, tiers], tier)

    def __init__(self, command, expected):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.tier = self._process.stdout.readline().decode().strip()
        assert self.tier == expected
        self._program = None

    def compile(self, records):
        def run(batch):
            if self._program is not records:
                self._program = records
                for record in [Record("reset"), *records]:
                    self._send(record)
            self._send(batch)

        return run

    def new_arena(self):
        return HostArena()

    def run_job(self, job):
        self._send(job)

    def _send(self, record):
        pipe = self._process.stdin
        pipe.write(serialize(record))
        pipe.flush()
        for result in record.results.values():
            assert self._process.stdout.readinto(raw_bytes(result)) == result.nbytes, "the emulated program died"

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0
