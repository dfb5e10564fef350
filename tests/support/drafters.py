"""Drafters for tests: a scripted one, and a random EAGLE-3 head with its definition in plain torch."""

import json
from itertools import count

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from ekiden.core.speculation.drafters import Proposal

HEADS, KV_HEADS, HEAD_DIM, THETA = 4, 2, 32, 10000.0


class ScriptedDrafter:
    """Knows every output, and errs after 0, 1, 2, ... right tokens in turn."""

    def __init__(self, submits, outputs, writes_pages=False):
        self._whole = {(tuple(s.tokens), s.sampling.seed): s.tokens + o for s, o in zip(submits, outputs, strict=True)}
        self._turns, self.accepted, self.writes_pages = count(), set(), writes_pages

    def propose(self, sequence, most):
        whole = self._whole[tuple(sequence.tokens[: sequence.prompt_len]), sequence.sampling.seed]
        tokens, right = (whole[sequence.scheduled :] + [0] * most)[:most], next(self._turns) % (most + 1)
        return Proposal([token ^ 1 if at == right else token for at, token in enumerate(tokens)], [1.0] * most)

    def learn(self, drafted, accepted):
        self.accepted.add(accepted)


def save_eagle_head(folder, target_folder, **changes):
    target = json.loads((target_folder / "config.json").read_text())
    size, vocab_size, generator = target["hidden_size"], target["vocab_size"], torch.Generator().manual_seed(1)
    kept = torch.randperm(vocab_size, generator=generator)[: vocab_size * 9 // 10].sort().values
    shapes = {
        "fc": (size, 3 * size),
        "lm_head": (len(kept), size),
        "norm": (size,),
        **{f"midlayer.{name}": (size,) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")},
        "midlayer.self_attn.q_proj": (HEADS * HEAD_DIM, 2 * size),
        **{f"midlayer.self_attn.{x}_proj": (KV_HEADS * HEAD_DIM, 2 * size) for x in "kv"},
        "midlayer.self_attn.o_proj": (size, HEADS * HEAD_DIM),
        **{f"midlayer.mlp.{x}_proj": (136, size) for x in ("gate", "up")},
        "midlayer.mlp.down_proj": (size, 136),
    }
    tensors = {"d2t": kept - torch.arange(len(kept)), "t2d": torch.isin(torch.arange(vocab_size), kept)}
    for name, shape in shapes.items():
        mean, deviation = (1.0, 0.2) if "norm" in name else (0.0, 1.5 * shape[-1] ** -0.5)
        tensors[f"{name}.weight"] = torch.empty(shape).normal_(mean, deviation, generator=generator)
    config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    config |= {"hidden_size": size, "intermediate_size": 136, "vocab_size": vocab_size, "draft_vocab_size": len(kept)}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM, "rope_theta": THETA}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@torch.no_grad()
def eagle_logits(folder, target, known, drafts):
    """The logits for each draft, as the head's authors lay it out: slot i has hidden state i and token i + 1."""
    tensors = {name.removesuffix(".weight"): value for name, value in load_file(folder / "model.safetensors").items()}
    layers = target.config.num_hidden_layers
    entering = target(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states
    features = torch.cat([entering[layer][0] for layer in (2, layers // 2, layers - 3)], 1) @ tensors["fc"].T
    tokens, logits = known[1:], torch.full((len(drafts), target.config.vocab_size), -torch.inf)
    for depth, draft in enumerate(drafts):
        out = _midlayer(tensors, target.model.embed_tokens.weight[tokens], features)[-1:]
        ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
        logits[depth, ids] = (_norm(out, tensors["norm"]) @ tensors["lm_head"].T)[0]
        tokens, features = [*tokens, draft], torch.cat([features, out])
    return logits


def _norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def _midlayer(tensors, embedded, features):
    w = {name.removeprefix("midlayer.").removesuffix("_proj"): value for name, value in tensors.items()}
    joined = torch.cat([_norm(embedded, w["input_layernorm"]), _norm(features, w["hidden_norm"])], 1)
    q, k, v = ((joined @ w[f"self_attn.{x}"].T).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1) for x in "qkv")
    angles = torch.outer(torch.arange(len(joined)), THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
    turned = (torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles) for x in (q, k))
    q, k = (torch.cat([x.real, x.imag], -1) for x in turned)
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    residual = features + mixed.transpose(0, 1).flatten(1) @ w["self_attn.o"].T
    x = _norm(residual, w["post_attention_layernorm"])
    return residual + (functional.silu(x @ w["mlp.gate"].T) * (x @ w["mlp.up"].T)) @ w["mlp.down"].T
