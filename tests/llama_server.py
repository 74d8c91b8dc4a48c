"""A real llama.cpp server on loopback."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen


@contextmanager
def llama_server(gguf_file, slots=1):
    """Its base URL, once it has loaded the model. It uses one thread."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = {"model": gguf_file, "port": port, "threads": 1, "parallel": slots, "ctx-size": 2048 * slots}
    serve = [
        "llama-server",
        "--host",
        "127.0.0.1",
        *(f"{each}" for name in flags for each in (f"--{name}", flags[name])),
    ]
    with subprocess.Popen(serve, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(port):
                assert process.poll() is None, f"This failed: {' '.join(serve)}"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _is_ready(port):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False
