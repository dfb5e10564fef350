"""Get a reply that fits a schema. The server lets the model write nothing else."""

from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Capital(BaseModel):
    city: str = Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


client = OpenAI(base_url="http://localhost:8000/v1", api_key="none")
reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Give the capital of France and its continent as JSON."}],
    response_format=Capital,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))
