"""What one request does or suffers stays with that request."""

import pytest

from tests.support.backends import cases
from tests.support.driver import drive, random_tokens, request

FAST = cases("bfloat16", "float32", interpreted=False)


@pytest.mark.parametrize("half", [0, 1], ids=["keys", "values"])
@pytest.mark.parametrize("options", FAST)
def test_nan_in_a_page_fails_its_request_alone_and_is_never_cached(checkpoint, options, half):
    victim, bystander, later = (request(random_tokens(seed, 90), max_tokens=30, logprobs=1) for seed in range(3))
    with drive(checkpoint("Llama"), kv={"tokens_per_block": 16}, **options) as driver:
        plain = driver.plain([victim, bystander, later])
        plans = driver.restart(pages=16, max_num_tokens=40).watch_plans()
        victim_id, bystander_id = driver.submit(victim), driver.submit(bystander)
        driver.step()
        # Mid-prompt, when no token is due that would show the damage.
        *_, first_page = plans[0].table_writes[0]
        driver.worker.runner.cache.arena[first_page, 0, half] = float("nan")
        driver.drain()

        assert driver.outputs[victim_id].reason == "error"
        assert "NaN" in driver.outputs[victim_id].message
        assert driver.outputs[victim_id].tokens == []
        assert driver.outputs[bystander_id] == plain[1]
        again, recycler = driver.run([victim, later])
        assert again.cached_tokens == 0
        assert [again, recycler] == [plain[0], plain[2]]


@pytest.mark.parametrize("options", FAST)
def test_prompt_logprobs_at_full_context_are_the_same_warm_and_take_bounded_memory(checkpoint, options, monkeypatch):
    submit = request(random_tokens(0, 4096), max_tokens=0, prompt_logprobs=5)
    with drive(checkpoint("Llama"), max_num_tokens=4096, **options) as driver:
        ops, rows_at_once = driver.worker.runner.ops, []
        logits = ops.logits
        monkeypatch.setattr(ops, "logits", lambda *args: rows_at_once.append(len(args[1])) or logits(*args))
        [cold] = driver.run([submit])
        [probe] = driver.run([request(submit.tokens[:4000], max_tokens=1)])
        [warm] = driver.run([submit])
    assert probe.cached_tokens == 3999
    assert len(cold.prompt_scores) == 4095
    assert warm == cold
    assert max(rows_at_once) <= ops.max_logit_rows <= 512
