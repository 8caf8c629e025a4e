"""Warms up the default context, and only then listens."""

import argparse
import gc
import http.client
import json
import os
import signal
import sys
import tempfile
import threading

from .contexts import Contexts
from .web import Server

PRELOAD = """
import pandas, matplotlib.pyplot
pandas.DataFrame({"x": [1.0, 2.0]}).plot(title="x")
pandas.DataFrame({"x": [1.0, 2.0]})
"""
# CPython rewrites a function's code during its first calls, which each copy would pay for in page faults.
REHEARSALS = 20


def run(port: int, code: str) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/execute", json.dumps({"code": code}), {"Content-Type": "application/json"})
    response = connection.getresponse()
    lines = response.read().splitlines()
    if response.status != 200 or any(json.loads(line)["type"] == "error" for line in lines):
        sys.exit(f"the interpreter cannot run {code!r}: {b' '.join(lines).decode()}")


def warm_up(contexts: Contexts) -> None:
    """Takes the path of a request, on a port that no client knows."""
    with Server(0, contexts) as server:
        for code in [PRELOAD, *["1+1"] * REHEARSALS, "get_ipython().kernel.start_afresh()"]:
            threading.Thread(target=server.handle_request, daemon=True).start()
            run(server.port, code)
    gc.collect()
    gc.freeze()


def main() -> None:
    parser = argparse.ArgumentParser(prog="bulkhead_interpreter", description=__doc__)
    parser.add_argument("--port", type=int, default=49999, help="0 picks a free one")
    parser.add_argument("--generation", default="/dev/sysgenid", help="the file that changes in each copy of the guest")
    options = parser.parse_args()

    # A shell's background job ignores SIGINT, and kernels would inherit that.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="interpreter-", ignore_cleanup_errors=True) as folder:
        contexts = Contexts(folder, os.path.abspath(options.generation))
        try:
            warm_up(contexts)
            with Server(options.port, contexts) as server:
                print(f"listening on 127.0.0.1:{server.port}", flush=True)
                while True:
                    server.handle_request()  # serve_forever would wake an idle guest twice a second
        finally:
            contexts.close()


main()
