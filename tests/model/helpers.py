import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ekiden.core.errors import StartupError
from tests.support.backends import REFERENCE
from tests.support.checkpoints import logprobs_of
from tests.support.driver import drive, random_tokens, request


def our_logprobs(folder, tokens, **options):
    with drive(folder, **REFERENCE | options) as driver:
        [output] = driver.run([request(tokens, max_tokens=0, prompt_logprobs=0)])
    return torch.tensor([score.logprob for score in output.prompt_scores])


def assert_matches(folder, model=None, length=50, **options):
    tokens, model = random_tokens(0, length), model or AutoModelForCausalLM.from_pretrained(folder)
    assert (our_logprobs(folder, tokens, **options) - logprobs_of(model, tokens)).abs().max() < 5e-3


def assert_refused(folder, message, **options):
    with pytest.raises(StartupError, match=message):
        our_logprobs(folder, [1], **options)


def edit_tensors(path, edit):
    tensors = load_file(path)
    edit(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
