"""A large step ends with only the rows that get logits, and changes no bit by that."""

import pytest

from tests.support.backends import cases, is_interpreted
from tests.support.checkpoints import save_random_model
from tests.support.driver import drive, random_tokens, request

TRITON = [case for case in cases("bfloat16", "float16") if case.values[0]["kernels"] == "cuda"]


@pytest.mark.parametrize("options", TRITON)
def test_dropping_rows_changes_no_bit(tmp_path, monkeypatch, options):
    from ekiden.worker.kernels.cuda import wanted

    small = is_interpreted(options)
    rows, lengths = (64, [1, 40, 3, 9, 30]) if small else (4096, [1, 2500, 3, 700, 90, 3900, 1200])
    if small:
        monkeypatch.setattr(wanted, "LEAST_ROWS", rows)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1} if small else {}
    save_random_model(tmp_path, "Qwen3Moe" if options["dtype"] == "bfloat16" else "Qwen3", vocab_size=100, **sizes)
    submits = [
        request(random_tokens(seed, length, 100), max_tokens=2, logprobs=1, prompt_logprobs=1 if seed == 3 else None)
        for seed, length in enumerate(lengths)
    ]
    moves, keep = [], wanted.Wanted
    monkeypatch.setattr(wanted, "Wanted", lambda rows: moves.append(len((made := keep(rows)).moves)) or made)
    with drive(tmp_path, max_num_tokens=rows, **options) as driver:
        plain = driver.restart(max_num_tokens=rows // 4).run(submits)
        assert not moves and {output.reason for output in plain} == {"length"}
        assert driver.restart().run(submits) == plain
        assert sum(moves) > 0
