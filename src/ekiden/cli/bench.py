"""`ekiden bench`."""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from typer import Option

from ekiden.cli.flags import MODEL_HELP, Json, engine_flags
from ekiden.core.errors import EkidenError
from ekiden.core.speculation import draft_length

if TYPE_CHECKING:
    from ekiden.tools.bench.report import Report

DEFAULT_REQUESTS = 32
TTFT_GOAL_MS, TPOT_GOAL_MS = 2000.0, 50.0
TRACE_HELP = "A file of requests: Mooncake's JSON lines, or Azure's CSV."

Speed = Annotated[float, Option(help="The trace's requests arrive so many times as fast.")]
TtftGoal = Annotated[float, Option(help="For a trace's goodput: the longest wait for the first token.")]
TpotGoal = Annotated[float, Option(help="For a trace's goodput: a request's longest mean time per further token.")]


@engine_flags
def bench(
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_HELP} With --url, only its shape is read, for the limit.")
    ] = None,
    url: Annotated[str | None, Option(help="Measure this OpenAI server instead of starting an engine.")] = None,
    served_model_name: Annotated[str | None, Option(help="With --url: which model, if it has several.")] = None,
    api_key: Annotated[str | None, Option(envvar="EKIDEN_API_KEY", help="With --url: the bearer token.")] = None,
    input_len: Annotated[int, Option(min=1, help="Random tokens in each prompt, after any shared prefix.")] = 128,
    output_len: Annotated[int, Option(min=1, help="Tokens to generate for each request.")] = 128,
    requests: Annotated[
        int | None, Option(min=1, help=f"How many requests to send; {DEFAULT_REQUESTS} if not given, or a whole trace.")
    ] = None,
    concurrency: Annotated[
        int | None, Option(min=1, help="Requests in flight; if not given, all of them, or as a trace's times have it.")
    ] = None,
    prefix_len: Annotated[int, Option(min=0, help="Tokens of a shared prefix before each prompt.")] = 0,
    prefixes: Annotated[int, Option(min=1, help="How many different prefixes the requests share.")] = 1,
    trace: Annotated[Path | None, Option(help=f"{TRACE_HELP} It gives the lengths, prefixes and times.")] = None,
    speed: Speed = 1.0,
    ttft_goal_ms: TtftGoal = TTFT_GOAL_MS,
    tpot_goal_ms: TpotGoal = TPOT_GOAL_MS,
    seed: Annotated[
        int | None, Option(min=0, help="Of the prompts; new each time if not given, so that no server has them cached.")
    ] = None,
    ceilings: Annotated[
        tuple[float, float] | None,
        Option(metavar="GB/S GFLOP/S", help="The device's read bandwidth and matmul rate, instead of measuring them."),
    ] = None,
    json: Json = False,
    *,
    options: dict[str, Any],
) -> None:
    """Measure throughput, latency and the share of the hardware's limit.

    Requests are greedy, ignore EOS and follow a short warm-up. The limit is shown for one worker that is started here
    or serves on this host's CPU, or if --ceilings is given. With MODEL, speculation is off unless it is configured.
    """
    import uvloop

    from ekiden.tools.bench import run
    from ekiden.tools.bench.outcomes import Goals, describe_summary
    from ekiden.tools.bench.remote import Server
    from ekiden.tools.bench.replay import Replay
    from ekiden.tools.bench.roofline import Ceilings
    from ekiden.tools.bench.trace import read_trace
    from ekiden.tools.bench.workload import Workload

    seed = secrets.randbits(32) if seed is None else seed
    server = spec = None
    if url is not None:
        dtype = options.pop("dtype", "auto")
        if options:
            raise EkidenError(f"with --url no engine is started, so these have no effect: {', '.join(options)}")
        server, spec = Server(url, api_key), run.read_spec(model) if model else None
        if spec and dtype != "auto":
            spec = msgspec.structs.replace(spec, dtype=dtype)
    elif not model:
        raise EkidenError("give a MODEL to start, or the --url of a server")
    if trace:
        replay = Replay(read_trace(trace, requests, speed), Goals(ttft_goal_ms, tpot_goal_ms), seed, concurrency)
        if server:
            summary = uvloop.run(run.replay_on_server(server, replay, served_model_name, spec))
        else:
            summary = run.replay_on_model(str(model), options, replay)
        show(summary, describe_summary(summary), json)
        return
    requests = requests or DEFAULT_REQUESTS
    workload = Workload(input_len, output_len, requests, concurrency or requests, prefix_len, prefixes)
    known = Ceilings(*ceilings) if ceilings else None
    if server:
        report = uvloop.run(run.bench_server(server, workload, seed, served_model_name, spec, known))
    else:
        _, [report] = run.bench_model(str(model), options, [run.Run(workload, seed)], known)
    show(report, _describe(report), json)


def show(report: object, rows: dict[str, str], json: bool) -> None:
    text = "\n".join(f"{name:<20}{value}" for name, value in rows.items())
    print(msgspec.json.encode(report).decode() if json else text)


def _describe(report: "Report") -> dict[str, str]:
    work, limit = report.workload, report.limit
    shared = f" after one of {work.prefixes} prefixes of {work.prefix_len}" if work.prefix_len else ""
    rows = {
        "Requests": f"{work.requests} in {report.duration_s:.2f} s, {work.streams} at a time (seed {report.seed})",
        "Tokens each": f"{work.input_len} in{shared}, {work.output_len} out",
        "Output throughput": f"{report.output_tokens_per_s:,.1f} tok/s",
        "Total throughput": f"{report.total_tokens_per_s:,.1f} tok/s ({report.cached_tokens:,} prompt tokens cached)",
    }
    latencies = {"First token": report.ttft_ms, "Between tokens": report.itl_ms, "Per output token": report.tpot_ms}
    for name, ms in latencies.items():
        if ms:
            rows[name] = f"p50 {ms.p50:,.2f} ms, p90 {ms.p90:,.2f} ms, p99 {ms.p99:,.2f} ms"
    if report.setup and draft_length(report.setup.options.speculative_config):
        rows["Speculation"] = "on, which random prompts flatter"
    if limit:
        rows["Share of the limit"] = f"{limit.share:.0%} of {limit.output_tokens_per_s:,.1f} tok/s ({limit.ceilings})"
        if limit.tpot_ms:
            rows["  decoding alone"] = f"{limit.tpot_share:.0%} of {limit.tpot_ms:.2f} ms a token"
    else:
        rows["Share of the limit"] = "unknown: give the hardware's --ceilings"
    return rows
