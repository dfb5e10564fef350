"""FP8 checkpoints in each published format, written without the product's code."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json

FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": "tensor"}
# The module that the formats with a list of exceptions leave whole.
KEPT = "model.layers.0.self_attn.o_proj"
CACHE_SCALES = (0.03, 0.02)


def compressed(weights, inputs, **changes):
    group = {"targets": ["Linear"], "weights": FLOAT8 | weights, "input_activations": inputs and FLOAT8 | inputs}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}
    return config | {"ignore": ["lm_head", r"re:.*\.0\.self_attn\.o_", "re:.*gate$"], **changes}


_MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "*.0.self_attn.o*"]}
_STATIC = {"tile": (None, None), "input_shape": ()}
_MODELOPT_TENSORS = {**_STATIC, "cache": ("k_proj.k_scale", "v_proj.v_scale")}
FORMATS = {
    "qwen": {
        "config": {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": [KEPT]},
        "tile": (128, 128),
        "scale_name": "weight_scale_inv",
        "scale_dtype": torch.bfloat16,
    },
    "autofp8": {"config": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": [KEPT]}, **_STATIC},
    "compressed-tensor": {
        "config": compressed({}, {"dynamic": False}, format="naive-quantized", kv_cache_scheme=FLOAT8),
        "tile": (None, None),
        "input_shape": (1,),
        "scale_dtype": torch.bfloat16,
        "cache": ("k_scale", "v_scale"),
    },
    "compressed-channel": {
        "config": compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        "tile": (1, None),
    },
    "compressed-block": {
        "config": compressed(
            {"strategy": "block", "block_structure": [128, 128]},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        "tile": (128, 128),
    },
    "modelopt-file": {"file": {"producer": {"name": "modelopt"}, "quantization": _MODELOPT}, **_MODELOPT_TENSORS},
    "modelopt-config": {
        "config": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": [KEPT], "kv_cache_scheme": FLOAT8},
        **_MODELOPT_TENSORS,
    },
}


def save_fp8(source, folder, name):
    """From a whole checkpoint. Returns the folders of the FP8 one and of the float32 one that it stands for."""
    form, generator = FORMATS[name], torch.Generator().manual_seed(0)
    stored, widened = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for key in sorted(widened):
        module = key.removesuffix(".weight")
        if not re.search(r"(_proj|\.w[123])$", module) or module == KEPT:
            continue
        stored[key], scales, widened[key] = _quantize(widened[key], form, generator)
        shape = form["input_shape"] if form["tile"] == (None, None) else scales.shape
        stored[f"{module}.{form.get('scale_name', 'weight_scale')}"] = scales.view(shape)
        if "input_shape" in form:
            stored[f"{module}.input_scale"] = (1 + torch.rand(form["input_shape"], generator=generator)) / 16
        if "cache" in form and module.endswith("k_proj"):
            for scale_name, scale in zip(form["cache"], CACHE_SCALES, strict=True):
                stored[module.replace("k_proj", scale_name)] = torch.tensor(scale)
    folders = [shutil.copytree(source, folder / kind) for kind in ("fp8", "widened")]
    for each, tensors in zip(folders, (stored, widened), strict=True):
        save_file(tensors, each / "model.safetensors", {"format": "pt"})
    edit_json(folders[0] / "config.json", quantization_config=form.get("config"))
    if "file" in form:
        (folders[0] / "hf_quant_config.json").write_text(json.dumps(form["file"]))
    return folders


def _quantize(weight, form, generator):
    height, width = (side or whole for side, whole in zip(form["tile"], weight.shape, strict=True))
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    # Scales that differ widely, so that taking a neighbour's shows.
    scales = peaks.clamp(min=1e-3) / 448 * (1.01 + 3 * torch.rand(peaks.shape, generator=generator))
    scales = scales.to(form.get("scale_dtype", torch.float32))
    factors = torch.kron(scales.float(), torch.ones(height, width))[: weight.shape[0], : weight.shape[1]]
    rounded = (weight / factors).to(torch.float8_e4m3fn)
    return rounded, scales, rounded.float() * factors
