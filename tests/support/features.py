"""Requests of every style, and a run of them with chosen features on."""

from itertools import combinations

from tests.support.driver import random_tokens, request

FEATURES = ("batched", "chunked", "warm", "partial", "preempted", "overlapped")
EVERY_COMBINATION = [set(chosen) for size in range(1, 7) for chosen in combinations(FEATURES, size)]
EACH_AND_ALL = [*({feature} for feature in FEATURES), set(FEATURES)]
STYLES = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 2, "repetition_penalty": 1.3},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": ((5, 2.0), (6, -100.0))},
    {"temperature": 1.2, "min_p": 0.05, "seed": 3, "min_tokens": 9, "stop_token_ids": tuple(range(0, 100, 2))},
    {"temperature": 0.9, "top_p": 0.5, "seed": 4, "prompt_logprobs": 2},
]


def workload(lengths, max_tokens, vocab_size=1003):
    return [
        request(
            random_tokens(index, length, vocab_size), max_tokens=max_tokens, logprobs=3, **STYLES[index % len(STYLES)]
        )
        for index, length in enumerate(lengths)
    ]


def run_with(driver, features, submits, chunk=37, **options):
    """Run the requests with exactly these features on, and check that each of them fired."""
    block = driver.worker.info.tokens_per_block
    longest = max(submits, key=lambda submit: submit.prompt_len)
    needed = driver.worker.runner.ops.setup.layout.pages_needed(longest.prompt_len + longest.sampling.max_tokens, block)
    driver.restart(
        pages=needed if "preempted" in features else None,
        kv={"enable_block_reuse": bool(features & {"warm", "partial"}), "enable_partial_reuse": "partial" in features},
        max_batch_size=len(submits) if "batched" in features else 1,
        max_num_tokens=chunk if "chunked" in features else driver.worker.runner.ops.setup.max_rows,
        enable_chunked_prefill="chunked" in features,
        disable_overlap_scheduler="overlapped" not in features,
        **options,
    )
    shared = (2 * block if "warm" in features else 0) + (7 if "partial" in features else 0)
    if shared:
        driver.run([request([*submits[0].tokens[:shared], submits[0].tokens[shared] ^ 1, 3], max_tokens=1)])
    plans = driver.watch_plans()
    ids = [driver.submit(submit) for submit in submits]
    if "preempted" in features:
        while len(driver.outputs[ids[0]].tokens) < 2:
            driver.step()
        for seed in range(3):  # a window leaves room for one
            driver.submit(request(random_tokens(seed, longest.prompt_len, 100)[::-1], priority=1.0, max_tokens=1))
    driver.drain()
    outputs = [driver.outputs[id_] for id_ in ids]

    first_chunk = plans[0].ends[0]
    assert outputs[0].cached_tokens == shared
    assert {
        "batched": max(len(plan.slots) for plan in plans) > 1,
        "chunked": first_chunk < submits[0].prompt_len,
        "warm": outputs[0].cached_tokens >= block,
        "partial": bool(plans[0].page_copies),
        "preempted": driver.stats.preemptions > 0,
        "overlapped": driver.stats.overlapped_steps > 0,
    } == {feature: feature in features for feature in FEATURES}
    return outputs
