"""Drafts change no token and no logprob bit, and the models that make them compute what they should."""

import json
from functools import partial

import pytest
import torch
from msgspec import structs
from transformers import AutoModelForCausalLM

from ekiden.core.errors import StartupError
from tests.support.backends import REFERENCE, cases
from tests.support.checkpoints import edit_json, save_random_model
from tests.support.drafters import ScriptedDrafter, eagle_logits, save_eagle_head
from tests.support.driver import drive, random_tokens, request
from tests.support.features import EACH_AND_ALL, run_with, workload
from tests.support.grammars import EOS, from_schema, save_model_with_tokenizer
from tests.support.relay import relay

pytestmark = pytest.mark.slow

KV = {"tokens_per_block": 16}
FAST = cases("bfloat16", interpreted=False)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Targets, and for each the drafters of the two kinds."""
    new = partial(tmp_path_factory.mktemp, "model")
    targets = {
        "Llama": save_model_with_tokenizer(new(), num_hidden_layers=8),
        "Gemma3": save_model_with_tokenizer(new(), family="Gemma3"),
        "Mistral": save_model_with_tokenizer(new(), family="Mistral", num_hidden_layers=6),
    }
    small = {"Llama": "Gemma3", "Gemma3": "Qwen3", "Mistral": "Llama"}
    return {
        family: {
            "target": target,
            "Draft_Target": save_model_with_tokenizer(new(), family=small[family], vocab_size=1001),
            "Eagle3": save_eagle_head(new(), target),
        }
        for family, target in targets.items()
    }


def config_for(folders, kind):
    model = {"speculative_model": str(folders[kind])} if kind in folders else {}
    return {"decoding_type": kind, "max_draft_len": 3, "adaptive": False, **model}


def requests(max_tokens=40):
    """Random models agree only by the noise that they share, or where few tokens are allowed."""
    grammar = from_schema({"type": "array", "items": {"enum": [True, None, "tea"]}, "minItems": 9})
    styles = [
        {"temperature": 4.0, "seed": 5},
        {"temperature": 3.0, "seed": 6, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "top_p": 0.95},
        {"logit_bias": ((7, 30.0), (8, 30.0)), "presence_penalty": 0.3, "min_tokens": 20, "stop_token_ids": (8,)},
        {"temperature": 1.0, "seed": 7, "grammar": grammar, "stop_token_ids": (EOS,)},
    ]
    more = [
        request(random_tokens(f"style {index}", 20 + index), max_tokens=max_tokens, logprobs=2, **style)
        for index, style in enumerate(styles)
    ]
    return workload([150, 1, 64, 65, 31, 140, 300], max_tokens) + more


@pytest.mark.parametrize("family", ["Llama", "Gemma3", "Mistral"])
@pytest.mark.parametrize("kind", ["SA", "Draft_Target", "Eagle3"])
@pytest.mark.parametrize("options", FAST)
def test_drafts_change_nothing_on_any_path(folders, family, kind, options):
    config, submits = config_for(folders[family], kind), requests()
    start = partial(drive, folders[family]["target"], kv=KV, speculative_config=config, **options)
    with start() as driver, start() as peer:
        plain = driver.plain(submits)
        # A step with drafts is read before the next is planned, so only steps without them can overlap.
        for features in [each for each in EACH_AND_ALL if each != {"overlapped"}]:
            assert run_with(driver, features, submits, speculative_config=config) == plain, features
            assert driver.stats.drafted_tokens > driver.stats.accepted_tokens > 0
        assert relay(peer, driver, submits, speculative_config=config) == plain
        assert driver.stats.accepted_tokens > 0
        assert driver.restart(speculative_config=config | {"adaptive": True}).run(submits) == plain


@pytest.mark.parametrize("options", FAST)
def test_every_length_of_acceptance(folders, options):
    config, submits = {"max_draft_len": 20, "adaptive": False}, requests(max_tokens=150)
    with drive(folders["Gemma3"]["target"], kv=KV, speculative_config=config, **options) as driver:
        plain = driver.plain(submits)
        drafter = ScriptedDrafter(submits, [output.tokens for output in plain])
        driver.restart(speculative_config=config).engine._speculator.drafter = drafter
        assert driver.run(submits) + driver.run_each(submits[:2]) == plain + plain[:2]
        assert drafter.accepted == set(range(21))


def watch_drafts(driver):
    """A list that grows by each step's known length, drafts and their logits. One request must run at a time."""
    drafter, steps, logits = driver.worker.runner.drafter, [], []
    compute, read = drafter.logits, drafter.read_drafts

    def noted_logits(rows):
        logits.append((result := compute(rows)).clone().cpu())
        return result

    def noted_drafts(plan):
        if drafts := read(plan):
            steps.append((plan.ends[0] - len(drafts[0]), drafts[0], torch.cat(logits)))
        logits.clear()
        return drafts

    drafter.logits, drafter.read_drafts = noted_logits, noted_drafts
    return steps


@pytest.mark.parametrize("kind", ["Draft_Target", "Eagle3"])
@pytest.mark.parametrize("options", cases("float32", interpreted=False))
def test_draft_logits_are_those_of_plain_torch(folders, kind, options):
    folder, config = folders["Llama"], config_for(folders["Llama"], kind)
    model = AutoModelForCausalLM.from_pretrained(folder["target" if kind == "Eagle3" else kind])
    first = request(
        random_tokens(0, 97, 1000), max_tokens=30, temperature=3.0, seed=1, logit_bias=((1001, -99), (1002, -99))
    )

    def check(submit, output):
        assert len(steps) < len(output.tokens) - 3, "some drafts must be accepted, for the drafter to catch up"
        for length, drafts, logits in steps:
            known = (submit.tokens + output.tokens)[:length]
            if kind == "Eagle3":
                wanted = eagle_logits(folder[kind], model, known, drafts)
            else:
                fed = torch.tensor([known + drafts[:-1]])
                wanted, logits = model(fed).logits[0, -len(drafts) :].detach(), logits[:, :1001]
            torch.testing.assert_close(logits, wanted, atol=2e-3, rtol=0)
        steps.clear()

    start = partial(drive, folder["target"], kv=KV, speculative_config=config, **options)
    with start() as driver, start() as peer:
        steps = watch_drafts(driver)
        [cold] = driver.restart(speculative_config=config, max_num_tokens=40).run([first])
        check(first, cold)
        # Whole blocks; then also pages that accepted drafts filled, and a part of one.
        for more in (0, 21):
            tokens = first.tokens + cold.tokens[:more]
            [warm] = driver.run([submit := structs.replace(first, tokens=tokens, prompt_len=len(tokens))])
            assert warm.cached_tokens == len(tokens) - 1
            check(submit, warm)
        check(first, *relay(peer, driver, [first], speculative_config=config))


@pytest.mark.parametrize("options", FAST)
def test_a_draft_that_gives_nan_harms_no_request(tmp_path, options):
    model = AutoModelForCausalLM.from_pretrained(save_random_model(tmp_path, "Llama"))
    submit, config = request(random_tokens(0, 30, 900), max_tokens=30, logprobs=1), {"adaptive": False}
    model.model.embed_tokens.weight.data[1000:1002] = torch.nan
    model.save_pretrained(tmp_path)
    with drive(tmp_path, speculative_config=config, **options) as driver:
        [plain] = driver.plain([submit])
        drafter = ScriptedDrafter([submit], [[*plain.tokens[:9], *[1000] * 21]])
        driver.restart(speculative_config=config).engine._speculator.drafter = drafter
        assert (driver.run([submit]), plain.reason) == ([plain], "length")


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("Eagle3", {"vocab_size": 999}, "vocab_size is 999, and this one's is 1003"),
        ("Eagle3", {"target_hidden_size": 64}, "hidden_size is 64"),
        ("Eagle3", {"num_hidden_layers": 2}, "num_hidden_layers is 2"),
        ("Eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}}, r"layers \[1, 2, 8\]"),
        ("Eagle3", {"norm_before_residual": True}, "norm_before_residual"),
        ("Eagle3", {"draft_vocab_size": 800}, "lm_head"),
        ("Draft_Target", {}, "set decoding_type to Eagle3"),
    ],
)
def test_a_head_that_does_not_fit_stops_start_up_by_name(folders, tmp_path, kind, change, message):
    target = folders["Llama"]["target"]
    config = {"decoding_type": kind, "speculative_model": str(save_eagle_head(tmp_path, target, **change))}
    with pytest.raises(StartupError, match=f"speculative_model .*{message}"):
        drive(target, speculative_config=config, **REFERENCE).__enter__()


def test_a_model_with_other_tokens_stops_start_up(folders, tmp_path):
    config = {"decoding_type": "Draft_Target", "speculative_model": str(tmp_path)}
    start = partial(drive, folders["Llama"]["target"], speculative_config=config, **REFERENCE)
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((folders["Llama"]["Draft_Target"] / name).read_bytes())
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    edit_json(tmp_path / "tokenizer.json", model=model | {"vocab": model["vocab"] | {"a": model["vocab"]["b"]}})
    with pytest.raises(StartupError, match="another vocabulary"):
        start().__enter__()
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="vocab_size is 1001, and the model's is 1003"):
        start().__enter__()
