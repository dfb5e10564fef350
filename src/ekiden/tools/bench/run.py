"""One benchmark from start to report: of an engine started here, or of a server at a URL."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import psutil
import uvloop
from msgspec import Struct, structs

from ekiden.core.cluster_config import FleetOptions, split_options
from ekiden.core.config import Options
from ekiden.core.errors import EkidenError
from ekiden.core.spec import ModelSpec, apply_options, parse_spec
from ekiden.core.spec.quantization import MODELOPT_FILE
from ekiden.front.files import ModelFiles, read_json
from ekiden.front.llm import LLM
from ekiden.front.params import SamplingParams
from ekiden.tools.bench.outcomes import Summary
from ekiden.tools.bench.remote import Server
from ekiden.tools.bench.replay import Replay
from ekiden.tools.bench.report import Report, Setup, summarize
from ekiden.tools.bench.roofline import Ceilings, Roofline, measure_ceilings
from ekiden.tools.bench.workload import Timing, Workload, measure

# Prompts for an unknown model stay within the smallest vocabulary in common use, Llama 2's.
SAFE_VOCAB_SIZE = 32000


class Worker(Struct):
    pid: int
    device: str
    device_name: str
    dtype: str
    cpu_threads: int
    pages: int
    max_seq_len: int
    max_prompt_len: int

    def measure_ceilings(self) -> Ceilings:
        return measure_ceilings(self.device, self.dtype, self.cpu_threads)


class _ClusterInfo(Struct):
    workers: list[Worker]


class _ServerInfo(Struct):
    spec: ModelSpec
    options: Options = Options()


def read_spec(model: str) -> ModelSpec:
    folder = ModelFiles(model, None).fetch(["config.json", MODELOPT_FILE])
    if not (folder / "config.json").exists():
        raise EkidenError(f"model {model!r} has no config.json")
    return parse_spec(*(read_json(folder / file, dict[str, Any]) for file in ("config.json", MODELOPT_FILE)))


class Run(NamedTuple):
    workload: Workload
    seed: int
    sampling: Mapping[str, Any] = {}  # for `SamplingParams`, in place of greedy decoding


def bench_model(
    model: str, options: Mapping[str, Any], runs: Sequence[Run], ceilings: Ceilings | None
) -> tuple[Worker, list[Report]]:
    """Start one engine and give it each run in turn. A cluster has a limit only if given `ceilings`."""
    options = _without_speculation(options)
    with LLM(model, **options) as llm:
        workers = msgspec.convert(llm.cluster_info(), _ClusterInfo).workers
        timings = [
            uvloop.run(measure(partial(_generate, llm, **sampling), workload, llm.spec.vocab_size, seed))
            for workload, seed, sampling in runs
        ]
    if not ceilings and len(workers) == 1:
        ceilings = workers[0].measure_ceilings()  # only now is the device's memory free
    setup = _setup(_ServerInfo(llm.spec, split_options(options, FleetOptions)[1]), workers)
    roofline = Roofline(setup.spec, setup.spec.dtype, ceilings) if ceilings else None
    return workers[0], [summarize(*run[:2], timed, roofline, setup) for run, timed in zip(runs, timings, strict=True)]


def replay_on_model(model: str, options: Mapping[str, Any], replay: Replay) -> Summary:
    with LLM(model, **_without_speculation(options)) as llm:
        workers = msgspec.convert(llm.cluster_info(), _ClusterInfo).workers
        return uvloop.run(replay.run(partial(_generate, llm), llm.spec.vocab_size, *_longest(workers)))


def _without_speculation(options: Mapping[str, Any]) -> dict[str, Any]:
    """Unless it is asked for: on random prompts a model falls into loops, which a drafter guesses for free."""
    return {"speculative_config": {"max_draft_len": 0}, **options}


def _setup(info: _ServerInfo, workers: list[Worker]) -> Setup:
    first = workers[0]
    return Setup(
        spec=structs.replace(apply_options(info.spec, info.options).held_on(first.device), dtype=first.dtype),
        options=info.options,
        workers=len(workers),
        device=first.device,
        device_name=first.device_name,
        pages=first.pages,
    )


def _longest(workers: list[Worker]) -> tuple[int, int]:
    """A sequence and a prompt."""
    if not workers:
        return sys.maxsize, sys.maxsize
    return max(one.max_seq_len for one in workers), max(one.max_prompt_len for one in workers)


async def _generate(llm: LLM, prompt: list[int], output_len: int, temperature: float = 0.0, **sampling: Any) -> Timing:
    params = SamplingParams(max_tokens=output_len, temperature=temperature, ignore_eos=True, **sampling)
    sent = time.perf_counter()
    result = llm.generate_async(prompt, params, streaming=True)
    arrivals = [time.perf_counter() async for _ in result]
    return Timing(sent, arrivals, len(result.prompt_token_ids), result.outputs[0].length, result.cached_tokens)


async def bench_server(
    server: Server,
    workload: Workload,
    seed: int,
    served_name: str | None = None,
    spec: ModelSpec | None = None,
    ceilings: Ceilings | None = None,
) -> Report:
    """`spec` describes the model of a server other than Ekiden, which describes its own."""
    async with server:
        served_name = served_name or await server.only_model()
        setup, workers = await _describe(server)
        spec = setup.spec if setup else spec
        if ceilings and not spec:
            raise EkidenError("this server does not describe its model; to get the limit, give MODEL beside --url")
        vocab_size = spec.vocab_size if spec else SAFE_VOCAB_SIZE
        timings = await measure(partial(server.complete, served_name), workload, vocab_size, seed)
    # A serving GPU has no memory to spare for measuring.
    if not ceilings and len(workers) == 1 and workers[0].device == "cpu" and _runs_here(server, workers[0]):
        ceilings = workers[0].measure_ceilings()
    roofline = Roofline(spec, spec.dtype, ceilings) if spec and ceilings else None
    return summarize(workload, seed, timings, roofline, setup)


async def replay_on_server(
    server: Server, replay: Replay, served_name: str | None = None, spec: ModelSpec | None = None
) -> Summary:
    async with server:
        send = partial(server.complete, served_name or await server.only_model())
        setup, workers = await _describe(server)
        spec = setup.spec if setup else spec
        return await replay.run(send, spec.vocab_size if spec else SAFE_VOCAB_SIZE, *_longest(workers))


async def _describe(server: Server) -> tuple[Setup | None, list[Worker]]:
    """Nothing for a server other than Ekiden."""
    with suppress(EkidenError):
        info = await server.fetch("/server_info", _ServerInfo)
        if workers := (await server.fetch("/cluster_info", _ClusterInfo)).workers:
            return _setup(info, workers), workers
    return None, []


def _runs_here(server: Server, worker: Worker) -> bool:
    """A loopback address alone proves nothing: it may be a tunnel."""
    try:
        return server.on_loopback and "ekiden.worker" in psutil.Process(worker.pid).cmdline()
    except psutil.Error:
        return False
