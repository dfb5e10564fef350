"""Routers compared on a trace, on simulated H100s that serve Llama-3.1-8B.

    .venv/bin/python benchmarks/fleet.py mooncake_conversation_trace.jsonl [--coarse] [--requests N]

D6  the hit rate against one cache of the fleet's size, and the p90 time to the first token against three other rules

Only the choice of a worker differs: under every rule, that worker fetches a much longer prefix from a peer that has it.
Full load is the rate at which our router finishes the trace when it always has `SATURATING` requests a worker.
"""

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ekiden.core.cluster_config import FleetOptions, RouterConfig
from ekiden.core.config import Options
from ekiden.core.routing.policy import Member, Policy
from ekiden.tools.bench.outcomes import Goals, Summary
from ekiden.tools.bench.trace import Arrival, read_trace
from ekiden.tools.simulate.fleet import Fleet
from ekiden.tools.simulate.machine import Machine, h100

GOALS = Goals(ttft_ms=2000, tpot_ms=50)
SATURATING = 32  # about what a pool holds of the Mooncake trace; with more, the queues evict what they would reuse
RULE_BLOCK_TOKENS = 64  # the rules count blocks, and should not change with --coarse


class Rule(Policy):
    """The lowest cost wins. It is given a worker, and the prompt's blocks that it has and lacks."""

    def __init__(self, cost: Callable[[Member, float, float], float]) -> None:
        super().__init__(RouterConfig())
        self._cost = cost

    def choose(
        self, candidates: Sequence[Member], length: int, cached: Mapping[str, int], conversation: str | None
    ) -> Member:
        def cost(one: Member) -> float:
            matched = cached.get(one.id, 0)
            return self._cost(one, matched / RULE_BLOCK_TOKENS, (length - matched) / RULE_BLOCK_TOKENS)

        return min(candidates, key=cost)


POLICIES: dict[str, Callable[[], Policy]] = {
    "Ekiden": lambda: Policy(RouterConfig("kv_cache_aware")),
    "Round robin": lambda: Policy(RouterConfig("round_robin")),
    "TensorRT-LLM's rule": lambda: Rule(lambda one, matched, uncached: 0.25 * one.requests - matched),
    "Dynamo's rule": lambda: Rule(lambda one, matched, uncached: uncached + one.tokens / RULE_BLOCK_TOKENS),
}


def run(machine: Machine, workers: int, policy: str, trace: list[Arrival], concurrency: int | None = None) -> Summary:
    fleet = Fleet(machine, FleetOptions(workers=workers))
    fleet.dispatcher.router.generation_policy = POLICIES[policy]()
    fleet.serve(trace, concurrency)
    return fleet.summarize(GOALS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--requests", type=int, help="only the trace's first so many")
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5, 0.9])
    parser.add_argument("--coarse", action="store_true", help="as in `ekiden simulate`")
    arguments = parser.parse_args()
    workers, trace = arguments.workers, read_trace(arguments.trace, arguments.requests)
    machine = h100(Options()).coarsened() if arguments.coarse else h100(Options())

    whole = machine._replace(pool_bytes=workers * machine.pool_bytes)
    bound = run(whole, 1, "Round robin", trace, concurrency=1).hit_rate
    full_speed = trace[-1].at_sec / run(machine, workers, "Ekiden", trace, SATURATING * workers).duration_s
    print(f"One cache of {whole.pool_tokens:,} tokens hits {bound:.1%}.")
    print(f"Full load is {full_speed:.2f} times the trace's speed.\n")
    print("| Load | Router | Hit rate | Of one cache | First token p50 | p90 | p99 | Per token p90 | Met goals |")
    print("|---" * 9 + "|")
    for load in arguments.loads:
        sped_up = read_trace(arguments.trace, arguments.requests, load * full_speed)
        for policy in POLICIES:
            one = run(machine, workers, policy, sped_up)
            hits = f"{one.hit_rate:.1%} | {one.hit_rate / bound:.0%}" if bound else "0% | "
            first = " | ".join(f"{ms:,.0f}" for ms in (one.ttft_p50_ms, one.ttft_p90_ms, one.ttft_p99_ms))
            pace = f"{one.tpot_p90_ms or 0:.1f} | {one.attainment:.1%}"
            print(f"| {load:.0%} | {policy} | {hits} | {first} | {pace} |", flush=True)
    print(f"\nTimes are in ms. Goals: {GOALS}. All runs took {time.process_time():.0f} s of CPU time.")


if __name__ == "__main__":
    main()
