"""How Ekiden and its CPU peers are started. `setup_peers` installs the peers."""

import asyncio
import contextlib
import shutil
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from ekiden.core.errors import EkidenError
from ekiden.tools.bench.remote import Server
from ekiden.tools.bench.workload import Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).resolve().parent
PEERS = HERE.parent / ".peers"
START_TIMEOUT_S = 300


def ekiden_command(model: object, port: int) -> list[object]:
    """It does not speculate, as the peers do not."""
    flags = ["--served_model_name", MODEL, "--device", "cpu", "--set", "speculative_config.max_draft_len=0"]
    return [Path(sys.executable).with_name("ekiden"), "serve", model, *flags, "--port", port]


def _ekiden(port: int, workload: Workload) -> list[object]:
    return ekiden_command(MODEL, port)


def _openvino(port: int, workload: Workload) -> list[object]:
    return [PEERS / "venv/bin/python", HERE / "openvino_server.py", PEERS / "openvino/model", port]


def _llama_cpp(port: int, workload: Workload) -> list[object]:
    return [
        PEERS / "llama.cpp/build/bin/llama-server",
        *("--model", PEERS / "llama.cpp/model.gguf", "--alias", MODEL, "--port", port, "--offline"),
        *("--flash-attn", "on", "--parallel", workload.streams),
        *("--ctx-size", workload.streams * (workload.prompt_len + workload.output_len + 8)),
        *("--cache-ram", 0),  # it would copy each finished request's KV cache, to no use here
        *("--samplers", "top_k", "--top-k", 1),  # its cheapest way to be greedy
    ]


COMMANDS = {"ekiden": _ekiden, "openvino": _openvino, "llama.cpp": _llama_cpp}


def serving(engine: str, workload: Workload) -> contextlib.AbstractAsyncContextManager[tuple[Server, int]]:
    return running(engine, lambda port: COMMANDS[engine](port, workload))


@contextlib.asynccontextmanager
async def running(engine: str, command_for: Callable[[int], list[object]]) -> AsyncIterator[tuple[Server, int]]:
    """A server on a free port, from the moment that it has made its first token; and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(word) for word in command_for(port)]
    if not shutil.which(command[0]):
        raise EkidenError(f"{command[0]} is missing; benchmarks/setup_peers installs the peers")
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(*command, stdout=log, stderr=log)
        try:
            async with Server(f"http://127.0.0.1:{port}") as server:
                await _first_token(server, process)
                yield server, process.pid
        except EkidenError as error:
            log.seek(0)
            raise EkidenError(f"{engine}: {error}\n{log.read()[-2000:].decode(errors='replace')}") from None
        finally:
            if process.returncode is None:
                process.terminate()
            await process.wait()


async def _first_token(server: Server, process: asyncio.subprocess.Process) -> None:
    deadline = asyncio.get_running_loop().time() + START_TIMEOUT_S
    while True:
        try:
            await server.complete(MODEL, [1000], 1)
            return
        except EkidenError:
            if process.returncode is not None or asyncio.get_running_loop().time() > deadline:
                raise
        await asyncio.sleep(0.02)
