"""OpenVINO GenAI's continuous batching behind as little of the OpenAI API as the benchmark needs.

It runs in the peer's own environment. It is spared detokenizing and validation, which Ekiden and llama.cpp pay for.
Usage: openvino_server.py MODEL_FOLDER PORT
"""

import asyncio
import itertools
import json
import queue
import sys
import threading

import numpy as np
import openvino
import openvino_genai as genai
import uvloop
from aiohttp import web

TOKEN_EVENT = b'data: {"choices": [{"index": 0, "text": ""}]}\n\n'


class Engine:
    """Steps the pipeline on a thread of its own, and wakes the event loop once a step."""

    def __init__(self, folder: str, loop: asyncio.AbstractEventLoop) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 1  # GB; left unset, the cache is copied each time it grows
        scheduler.max_num_batched_tokens = 2048
        # The cache has 16 bits, as the other engines' have. Without bfloat16 instructions it computes in float32.
        native = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        cache, arithmetic = ("bf16", "bf16") if native else ("f16", "f32")
        properties = {"KV_CACHE_PRECISION": cache, "INFERENCE_PRECISION_HINT": arithmetic}
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._loop = loop
        self._arrivals: queue.SimpleQueue[tuple[list[int], int, asyncio.Queue[int]]] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, prompt: list[int], max_tokens: int) -> asyncio.Queue[int]:
        """The queue gets the number of new tokens after each step that made some, and 0 at the end."""
        counts: asyncio.Queue[int] = asyncio.Queue()
        self._arrivals.put((prompt, max_tokens, counts))
        return counts

    def _run(self) -> None:
        ids = itertools.count()
        running = {}
        while True:
            while not running or not self._arrivals.empty():
                prompt, max_tokens, counts = self._arrivals.get()
                config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
                running[counts] = self._pipeline.add_request(next(ids), openvino.Tensor(np.array([prompt])), config)
            self._pipeline.step()
            news = []
            for counts, handle in list(running.items()):
                while handle.can_read():
                    news += [(counts, len(out.generated_ids)) for out in handle.read().values() if out.generated_ids]
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    news.append((counts, 0))
                    del running[counts]
            self._loop.call_soon_threadsafe(_deliver, news)


def _deliver(news: list[tuple[asyncio.Queue[int], int]]) -> None:
    for counts, count in news:
        counts.put_nowait(count)


async def make_app(folder: str) -> web.Application:
    engine = Engine(folder, asyncio.get_running_loop())

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        counts = engine.submit(body["prompt"], body["max_tokens"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 0}
        while count := await counts.get():
            usage["completion_tokens"] += count
            await response.write(TOKEN_EVENT)
        await response.write_eof(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode())
        return response

    async def models(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": folder}]})

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/v1/models", models)])
    return app


if __name__ == "__main__":
    folder, port = sys.argv[1:]
    web.run_app(make_app(folder), host="127.0.0.1", port=int(port), access_log=None, loop=uvloop.new_event_loop())
