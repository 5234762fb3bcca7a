"""Runs a training command as several processes on this machine, which divide its GPUs among them.

python scripts/launch.py 4 retrofit ckpt/base datasets/rayleigh_benard --out runs/rb
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("processes", type=int)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="jaxretro's arguments")
    arguments = parser.parse_args()
    if arguments.processes < 1:
        parser.error("give at least one process")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    shared["JAX_NUM_PROCESSES"] = str(arguments.processes)
    # That variable would put every worker on the same GPUs.
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_LOCAL_DEVICE_IDS"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "jaxretro", *arguments.command],
            env=inherited | shared | {"JAX_PROCESS_ID": str(rank)},
        )
        for rank in range(arguments.processes)
    ]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the workers too
    signal.signal(signal.SIGTERM, lambda *_: [worker.terminate() for worker in workers])
    while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
        time.sleep(0.1)
    # Once one has ended, the others can finish what they write, but would wait for ever in a further step.
    deadline = time.monotonic() + 30
    for worker in workers:
        try:
            worker.wait(None if max(code or 0 for code in codes) > 128 else max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            worker.kill()
    return next((code if code > 0 else 128 - code for code in codes if code), 0)


if __name__ == "__main__":
    sys.exit(main())
