"""8-bit weights and the FP8 cache, against the whole model that they stand for."""

import shutil
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ekiden.core.config import parse_options
from ekiden.core.errors import StartupError
from ekiden.core.messages import Launch
from ekiden.core.spec import parse_spec
from ekiden.core.spec.quantization import Quantization
from ekiden.tools.bench.run import read_spec
from ekiden.worker import machine
from ekiden.worker.kernels.ops import FP8, Scales
from ekiden.worker.kernels.reference import backend as reference
from ekiden.worker.kernels.reference.fp8 import round_inputs
from ekiden.worker.model import quantize as quantizing
from ekiden.worker.model.weights import refuse_unused
from ekiden.worker.ranks.rank import Rank
from ekiden.worker.worker import _likeness
from tests.model.helpers import assert_matches, assert_refused, edit_tensors, our_logprobs
from tests.support.backends import REFERENCE, cases
from tests.support.checkpoints import edit_json, family_config, logprobs_of
from tests.support.driver import random_tokens
from tests.support.quantized import CACHE_SCALES, FLOAT8, FORMATS, KEPT, compressed, save_fp8

slow = pytest.mark.slow
# Between them: blocks cut short on both axes, experts under both kinds of name, biases, a tied head and windows.
PUBLISHED = [
    ("qwen", "Qwen3Moe"),
    ("autofp8", "Qwen3"),
    ("compressed-tensor", "Mixtral"),
    ("compressed-channel", "Mistral"),
    ("compressed-block", "Qwen2"),
    ("modelopt-file", "Llama"),
    ("modelopt-config", "Qwen3Moe"),
]
# Mean errors of a logprob. These random models are far more sensitive than trained ones; unrelated logprobs would be
# 1.7 apart.
MAX_ERROR = {"fp8": 0.5, "int8": 0.15, "fp8 cache": 0.2}
TOKENS = random_tokens(0, 300)
QUERY, DOWN = "model.layers.1.self_attn.q_proj", "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def published(checkpoint, tmp_path_factory):
    return cache(lambda name, family: save_fp8(checkpoint(family), tmp_path_factory.mktemp(name), name))


@pytest.fixture
def copy_of_fp8(published, tmp_path):
    return lambda name, family: shutil.copytree(published(name, family)[0], tmp_path / name)


@pytest.fixture
def only_weights_rounded(monkeypatch):
    """With no rounding at run time, what was loaded shows exactly."""
    monkeypatch.setattr(reference, "round_inputs", lambda x, _: x)
    monkeypatch.setattr(reference, "to_fp8", lambda x: x)
    monkeypatch.setattr("ekiden.worker.kernels.ops.Setup.cache_dtype", torch.float32)


def load(folder, **options):
    """The decoder, and what a peer would have to match."""
    options = parse_options(REFERENCE | {"max_num_tokens": 8} | options)
    # Only a worker whose pages can leave it takes a fingerprint.
    kv = structs.replace(options.kv_cache_config, max_tokens=64, disk_cache_size=1, disk_cache_path="unused")
    options = structs.replace(options, kv_cache_config=kv)
    launch = Launch(str(folder), read_spec(str(folder)), options, "", 0)
    rank = Rank(launch, lambda _: None, [])
    refuse_unused(rank.spec, rank.facts[0].unused)
    return rank.runner.decoder, str(_likeness(rank))


@cache
def exact_logprobs(folder):
    return logprobs_of(AutoModelForCausalLM.from_pretrained(folder), TOKENS)


def assert_error_within(kind, folder, whole_folder, options):
    """The stated bound, and for FP8 about the error of the reference kernels, which define its rounding."""
    ours, defined = (
        (our_logprobs(folder, TOKENS, max_num_tokens=128, **each) - exact_logprobs(whole_folder)).abs().mean()
        for each in (options, options | REFERENCE)
    )
    print(f"mean error {ours:.3f}, the reference kernels' {defined:.3f}")
    assert max(ours, defined) < MAX_ERROR[kind]
    assert kind == "int8" or ours < 1.3 * defined


@slow
@pytest.mark.parametrize(("name", "family"), PUBLISHED)
def test_published_weights_are_read_exactly(published, only_weights_rounded, name, family):
    folder, widened = published(name, family)
    assert (our_logprobs(folder, TOKENS) - exact_logprobs(widened)).abs().max() < 5e-3


@pytest.mark.parametrize(("name", "family"), PUBLISHED)
@pytest.mark.parametrize("options", cases("bfloat16", interpreted=False))
def test_published_formats_as_they_run(published, name, family, options):
    assert_error_within("fp8", *published(name, family), options)


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3Moe"])
@pytest.mark.parametrize("kind", ["fp8", "int8", "fp8 cache"])
@pytest.mark.parametrize("options", cases("bfloat16", interpreted=False))
def test_quantizing_at_load(checkpoint, family, kind, options):
    options = options | ({"kv": {"dtype": "fp8"}} if kind == "fp8 cache" else {"quantization": kind})
    if kind == "int8" and options["kernels"] == "cuda":
        assert_refused(checkpoint(family), "'int8' is for CPUs", **options)
    else:
        assert_error_within(kind, checkpoint(family), checkpoint(family), options)


@slow
@pytest.mark.parametrize(("kind", "dtype", "head"), [("fp8", FP8, torch.float32), ("int8", torch.int8, torch.int8)])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_what_is_quantized_at_load(checkpoint, kind, dtype, head, load_format):
    for family in ("Qwen2", "Mixtral"):
        decoder, _ = load(checkpoint(family), quantization=kind, load_format=load_format)
        weights, layer = decoder.weights, decoder.weights.layers[0]
        assert {matrix.weight.dtype for matrix in (layer.qkv, layer.out, layer.gate_up, layer.down)} == {dtype}
        assert (weights.embedding.weight.dtype, weights.head.weight.dtype) == (torch.float32, head)
        assert layer.router is None or layer.router.scales is None
        assert held_bytes(weights) == decoder.ops.setup.spec.total_bytes(4)


def held_bytes(weights):
    layers = [matrix for x in weights.layers for matrix in (x.qkv, x.out, x.router, x.gate_up, x.down) if matrix]
    distinct = {id(matrix): matrix for matrix in [weights.embedding, weights.head, *layers]}.values()
    return sum(matrix.weight.nbytes + (matrix.scales.weight.nbytes if matrix.scales else 0) for matrix in distinct)


@slow
@pytest.mark.parametrize(("name", "family"), PUBLISHED)
def test_dummy_weights_have_the_published_format(published, name, family):
    def form(matrix):
        return matrix.weight.dtype, matrix.scales and (matrix.scales.weight.shape, matrix.scales.input is None)

    folder = published(name, family)[0]
    real, dummy = (load(folder, load_format=load_format)[0] for load_format in ("auto", "dummy"))
    for ours, theirs in zip(dummy.weights.layers, real.weights.layers, strict=True):
        assert all(form(getattr(ours, x)) == form(getattr(theirs, x)) for x in ("qkv", "out", "gate_up", "down"))
    assert real.ops.setup.spec.quantization.whole == {KEPT}
    assert held_bytes(real.weights) == held_bytes(dummy.weights) == real.ops.setup.spec.total_bytes(4)
    assert 0.5 < our_logprobs(folder, TOKENS[:30], load_format="dummy").std() < 2


@slow
@pytest.mark.parametrize(("name", "family"), [row for row in PUBLISHED if "cache" in FORMATS[row[0]]])
def test_stored_scales_of_inputs_and_cache(published, name, family):
    folder = published(name, family)[0]
    decoder, stored = load(folder)[0], load_file(folder / "model.safetensors")
    layer = decoder.weights.layers[0]
    assert decoder.ops.setup.fp8_cache
    assert (layer.cached.key_scale, layer.cached.value_scale) == pytest.approx(CACHE_SCALES)
    for matrix, parts in [(layer.qkv, ("q_proj", "k_proj", "v_proj")), (layer.down, ("down_proj", "w2"))]:
        ends = tuple(f"{part}.input_scale" for part in parts)
        assert matrix.scales.input == max(
            float(x) for key, x in stored.items() if ".layers.0." in key and key.endswith(ends)
        )


@slow
def test_fp8_that_the_kernels_take_whole_is_widened(published, copy_of_fp8, only_weights_rounded):
    """A matrix of which one part was left out, and a head."""
    folder, widened = copy_of_fp8("compressed-block", "Qwen3"), published("compressed-block", "Qwen3")[1]
    model = AutoModelForCausalLM.from_pretrained(widened)
    head = (model.lm_head.weight.data * 64).to(FP8)
    model.lm_head.weight.data = head.float() / 64

    def edit(tensors):
        del tensors[f"{QUERY}.weight_scale"]
        tensors[f"{QUERY}.weight"] = model.get_submodule(QUERY).weight.data
        tensors.update({"lm_head.weight": head, "lm_head.weight_scale": torch.full((8, 1), 1 / 64)})

    edit_tensors(folder / "model.safetensors", edit)
    assert_matches(folder, model)


@slow
def test_the_fingerprint_sees_weights_scales_and_options(checkpoint, copy_of_fp8):
    folder = copy_of_fp8("modelopt-file", "Llama")
    fingerprints = [load(folder)[1]]
    assert load(folder)[1] == fingerprints[0]
    for name in (
        f"{DOWN}.weight",
        f"{DOWN}.weight_scale",
        f"{DOWN}.input_scale",
        QUERY.replace("q_proj", "v_proj.v_scale"),
    ):
        edit_tensors(folder / "model.safetensors", lambda x, name=name: x[name].view(-1).view(torch.uint8)[0].add_(1))
        fingerprints.append(load(folder)[1])
    for options in ({}, {"quantization": "fp8"}, {"quantization": "int8"}, {"kv_cache_config": {"dtype": "fp8"}}):
        fingerprints.append(load(checkpoint("Llama"), **options)[1])
    assert len(set(fingerprints)) == len(fingerprints)


@slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN}.weight_scale": None}, f"lacks tensor '{DOWN}.weight_scale'"),
        ({f"{DOWN}.input_scale": None}, f"lacks tensor '{DOWN}.input_scale'"),
        ({f"{DOWN}.input_scale": torch.tensor(0.0)}, "input_scale' is 0.0"),
        ({f"{DOWN}.weight_scale": torch.ones(96)}, r"weight_scale' has shape \[96\]"),
        ({f"{DOWN}.weight_scale": torch.ones(1, dtype=torch.uint8)}, "uint8"),
        ({f"{DOWN}.weight": torch.ones(96, 200)}, f"no use for tensor '{DOWN}"),
        ({f"{DOWN}.weight": torch.ones(96, 200).to(torch.float8_e5m2)}, "float8_e5m2"),
        ({f"{DOWN}.pre_quant_scale": torch.ones(200)}, "no use for.*pre_quant_scale"),
        ({"model.layers.1.self_attn.v_proj.v_scale": None}, "lacks tensor.*v_scale"),
    ],
)
def test_no_scale_is_missing_or_unused_silently(copy_of_fp8, changes, message):
    def edit(tensors):
        for name, tensor in changes.items():
            tensors.pop(name) if tensor is None else tensors.update({name: tensor})

    folder = copy_of_fp8("modelopt-file", "Llama")
    edit_tensors(folder / "model.safetensors", edit)
    assert_refused(folder, message)


@slow
def test_options_that_do_not_fit_are_refused(checkpoint, copy_of_fp8):
    folder = copy_of_fp8("autofp8", "Qwen3")
    assert_refused(folder, "'int8' needs whole weights", quantization="int8")
    assert_refused(checkpoint("Llama"), "'int8' is for CPUs", quantization="int8", kernels="cuda")
    edit_json(folder / "config.json", quantization_config=None)
    assert_refused(folder, "no quantization_config", quantization="fp8")


@slow
@pytest.mark.parametrize(("kind", "fits"), [(None, False), ("fp8", False), ("int8", True)])
def test_the_memory_check_knows_what_a_cpu_holds(checkpoint, monkeypatch, kind, fits):
    folder = checkpoint("Mixtral")
    monkeypatch.setattr(machine, "free_bytes", lambda _: (folder / "model.safetensors").stat().st_size * 2 // 3)
    with nullcontext() if fits else pytest.raises(StartupError, match="too little memory: the weights"):
        load(folder, quantization=kind)


DYNAMIC = {"strategy": "token", "dynamic": True}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({"quant_method": method}, f"'{method}'") for method in ("awq", "gptq", "bitsandbytes", "mxfp4")),
        ({"load_in_8bit": True}, "without a quant_method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"\[1, 32\]"),
        ({"quant_method": "fp8", "activation_scheme": "none"}, "activation_scheme"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "'NVFP4'"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "INT8"}, "KV cache in 'INT8'"),
        (compressed({"type": "int"}, DYNAMIC), "int8 weights"),
        (compressed({"num_bits": 4}, DYNAMIC), "float4 weights"),
        (compressed({"strategy": "group"}, DYNAMIC), "scaled by 'group'"),
        (compressed({"strategy": "block", "block_structure": [64, 64]}, DYNAMIC), r"\[64, 64\]"),
        (compressed({}, None), "weights alone"),
        (compressed({}, {"symmetric": False}), "asymmetric"),
        (compressed({}, DYNAMIC, kv_cache_scheme=FLOAT8 | {"strategy": "attn_head"}), "'attn_head'"),
        (compressed({}, DYNAMIC, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed({}, DYNAMIC, ignore=["re:("]), "bad pattern"),
    ],
)
def test_other_schemes_are_refused_by_name(config, message):
    values = family_config("Llama").to_dict() | {"architectures": ["LlamaForCausalLM"], "quantization_config": config}
    with pytest.raises(StartupError, match=message):
        parse_spec(values)


@pytest.mark.parametrize(
    ("dtype", "granularity", "scales_an_expert"),
    [("int8", "channel", 200), ("fp8", "channel", 200), ("fp8", "block", 2 * 3), ("fp8", "tensor", 1)],
)
def test_rounding_weights(monkeypatch, dtype, granularity, scales_an_expert):
    monkeypatch.setitem(quantizing.SLAB_ELEMENTS, "cpu", 20_000)
    weight = torch.randn(2, 200, 264, generator=torch.Generator().manual_seed(0))
    weight[1, 5] = 0
    rounded, scales = quantizing.quantize(weight, Quantization(dtype, granularity))
    assert len(scales[0].unique()) == scales_an_expert
    assert rounded.float().abs().max() == {"int8": 127, "fp8": 448}[dtype]
    half_a_step = scales / 2 if dtype == "int8" else weight.abs() / 16 + scales.max() / 1024
    assert ((Scales(scales).widen(rounded) - weight).abs() <= 1.001 * half_a_step).all()


def test_rounding_inputs():
    x = torch.zeros(2, 136)
    x[0, [0, 1, 130]] = torch.tensor([896, 35, -0.001])

    def rounded(blocks, fixed=None):
        return round_inputs(x, Scales(torch.ones(1, blocks), fixed))[:, [0, 1, 130]].flatten().tolist()

    assert rounded(blocks=1) == [896, 36, 0, 0, 0, 0]
    assert rounded(blocks=2) == pytest.approx([896, 36, -0.001, 0, 0, 0])
    assert rounded(blocks=2, fixed=0.5) == [224, 36, -(2**-10), 0, 0, 0]
