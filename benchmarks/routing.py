"""How long the router takes to place one 8k prompt, hashing included. Run: python benchmarks/routing.py"""

import random
import statistics
import time

from ekiden.core.cluster_config import Routing
from ekiden.core.messages import Sampling, Stats, Submit, WorkerInfo
from ekiden.core.pages import block_keys
from ekiden.core.routing.router import Router

PROMPT_TOKENS, SYSTEM_TOKENS, BLOCK_TOKENS = 8192, 1024, 64
CONVERSATIONS_EACH, ROUNDS = 4, 2000


def make_fleet(workers, context_share, rng):
    """Every worker holds one system prompt and conversations of its own. Returns prompts that continue those."""
    router, prompts = Router(Routing()), []
    system = rng.choices(range(100_000), k=SYSTEM_TOKENS)
    for number in range(workers):
        own = [system + rng.choices(range(100_000), k=PROMPT_TOKENS - SYSTEM_TOKENS) for _ in range(CONVERSATIONS_EACH)]
        prompts.append(own[0])
        info = WorkerInfo(
            id=f"worker-{number}",
            pid=0,
            device="cpu",
            device_name="",
            kernels="cpu",
            dtype="bfloat16",
            cpu_threads=1,
            tokens_per_block=BLOCK_TOKENS,
            pages=4096,
            context_length=32768,
            max_seq_len=32768,
            max_prompt_len=32768,
            stats=Stats(),
            role="context" if number < workers * context_share else "generation" if context_share else "both",
            cached_blocks=[key for prompt in own for key in block_keys(prompt[:-512], "", BLOCK_TOKENS)],
        )
        router.join(info, "")
    return router, rng.sample(prompts, 64)


def median_ms(context_share, sizes):
    """The fleets take turns, so that a change in the machine's speed meets them alike."""
    rng = random.Random(0)
    fleets = [(*make_fleet(size, context_share, rng), []) for size in sizes]
    for _ in range(ROUNDS):
        for router, prompts, times in fleets:
            submit = Submit(0, rng.choice(prompts), PROMPT_TOKENS, Sampling(max_tokens=256))
            start = time.perf_counter()
            route = router.route(submit)
            times.append(time.perf_counter() - start)
            route.start()
    return [1000 * statistics.median(times) for _, _, times in fleets]


if __name__ == "__main__":
    for name, context_share in (("all workers alike", 0), ("half prefill, half decode", 0.5)):
        small, large = median_ms(context_share, (64, 640))
        print(f"{name:<26} 64 workers: {small:.3f} ms   640 workers: {large:.3f} ms ({large / small:.2f}x)")
