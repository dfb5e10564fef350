"""Generate without a server: a batch, and then a stream."""

from ekiden import LLM, SamplingParams

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    prompts = ["The capital of France is", "The largest planet is"]
    for result in llm.generate(prompts, SamplingParams(max_tokens=12)):
        print(f"{result.prompt}{result.outputs[0].text}")

    params = SamplingParams(max_tokens=32, temperature=0.7, seed=1)
    for result in llm.generate_async("A relay race is", params, streaming=True):
        print(result.outputs[0].text_diff, end="", flush=True)
    print()
