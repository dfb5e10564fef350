"""The same names as `ekiden`, for programs that import from `tensorrt_llm.llmapi`."""

from ekiden import *  # noqa: F403
