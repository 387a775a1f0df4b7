"""Runs helper scripts as real processes, on loopback and with a time limit."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
# This is for a hang, so it is far above what a script takes on a busy machine.
LIMIT_SECONDS = 900


def run_all(commands, **environment):
    """Runs `python <command>` for each at once, and returns their outputs. A value of None unsets a variable."""
    path = os.pathsep.join([str(ROOT), str(HELPERS), os.environ.get("PYTHONPATH", "")])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {
        "PYTHONPATH": path,
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "XLA_FLAGS": None,
    }
    env = {name: value for name, value in {**os.environ, **settings, **environment}.items() if value is not None}
    deadline = time.monotonic() + LIMIT_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        logs, running = [Path(folder, f"{index}.log") for index in range(len(commands))], []
        try:
            for command, log in zip(commands, logs, strict=True):
                with log.open("w") as out:
                    running.append(
                        subprocess.Popen([sys.executable, *map(str, command)], env=env, stdout=out, stderr=out)
                    )
            while time.monotonic() < deadline and None in (codes := [p.poll() for p in running]) and not any(codes):
                time.sleep(0.1)
        finally:
            for process in running:
                process.kill()
        codes, outputs = [process.wait() for process in running], [log.read_text() for log in logs]
    cause = f"exit codes {codes}" if time.monotonic() < deadline else f"still running after {LIMIT_SECONDS} s"
    assert not any(codes), "\n".join([cause, *(output[-2500:] for output in outputs)])
    return outputs
