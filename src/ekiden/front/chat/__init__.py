"""Chats: messages and tools to a prompt, and the model's text to reasoning, an answer and tool calls."""
