"""Options as they are written for TensorRT-LLM or vLLM."""
