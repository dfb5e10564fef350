"""What the front reads from a model's folder."""

import json

import pytest

from ekiden import StartupError
from ekiden.core.config import Options
from ekiden.front.model import load_model
from tests.front.helpers import write_model


def test_eos_ids_are_also_found_under_text_config(tmp_path):
    write_model(tmp_path, text_config={"eos_token_id": [77]})
    assert 77 in load_model(str(tmp_path), Options(), None).eos_token_ids


def test_modelopts_file_is_read(model):
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(StartupError, match="NVFP4"):
        load_model(str(model), Options(), None)


@pytest.mark.parametrize(("choice", "temperature"), [(None, 0.3), ("auto", 0.3), ("trtllm", 1.0)])
def test_the_models_sampling_defaults_can_be_ignored(tmp_path, choice, temperature):
    write_model(tmp_path, generation={"temperature": 0.3})
    assert (
        load_model(str(tmp_path), Options(generation_config=choice), None).sampling_defaults["temperature"]
        == temperature
    )
