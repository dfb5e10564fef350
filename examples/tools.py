"""Let the model call a function, and give it the result."""

import json

from openai import OpenAI

TEMPERATURES = {"Paris": 14, "Tokyo": 21}
TOOL = {
    "name": "get_temperature",
    "description": "The temperature in a city now, in degrees Celsius.",
    "parameters": {"type": "object", "properties": {"city": {"enum": list(TEMPERATURES)}}, "required": ["city"]},
}

client = OpenAI(base_url="http://localhost:8000/v1", api_key="none")
request = {
    "model": client.models.list().data[0].id,
    "tools": [{"type": "function", "function": TOOL}],
    "temperature": 0,
    "max_tokens": 64,
}
messages = [{"role": "user", "content": "How warm is it in Tokyo?"}]

# A model that was trained on tools can choose by itself. "required" makes any model call one, with valid arguments.
reply = client.chat.completions.create(messages=messages, tool_choice="required", parallel_tool_calls=False, **request)
messages.append(reply.choices[0].message)
for call in reply.choices[0].message.tool_calls:
    city = json.loads(call.function.arguments)["city"]
    print(f"{call.function.name}({city!r}) = {TEMPERATURES[city]}")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{TEMPERATURES[city]} degrees"})

# SmolLM2-135M tends to repeat the result. A larger model puts it into a sentence.
print(client.chat.completions.create(messages=messages, tool_choice="none", **request).choices[0].message.content)
