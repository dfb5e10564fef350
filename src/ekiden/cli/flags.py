"""The engine's flags, declared once for every command that starts a model."""

import functools
import inspect
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import typer

from ekiden.core.cluster_config import FrontOptions, Layout, RegistryConfig, parse_cluster, parse_role, split_options
from ekiden.core.errors import StartupError

MODEL_HELP = "A Hugging Face model name, or a folder."

LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"] | None,
    typer.Option("--log_level", help="How much to log; info if not given."),
]
ClusterKey = Annotated[
    str | None,
    typer.Option(
        "--cluster_key", envvar="EKIDEN_CLUSTER_KEY", help="The secret of a cluster's members; needed off loopback."
    ),
]


def _check_api_key(key: str | None) -> str | None:
    """An empty variable is more likely a secret that failed to load than a wish for no key."""
    key = os.environ.get("EKIDEN_API_KEY") if key is None else key
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise StartupError("the API key must be printable ASCII with no spaces, and not empty")
    return key


ApiKey = Annotated[
    str | None,
    typer.Option(
        "--api_key", envvar="EKIDEN_API_KEY", callback=_check_api_key, help="Clients must send it as a bearer token."
    ),
]


class Flag(NamedTuple):
    name: str
    type: Any
    help: str = ""  # empty for flags that are taken only so that they can be answered by name
    key: str = ""  # the option that it sets, where that has another name
    alias: str = ""


FLAGS = (
    Flag("workers", int, "Start this many workers, each of which prefills and decodes."),
    Flag("prefill", int, "Start this many prefill workers; goes with --decode."),
    Flag("decode", int, "Start this many decode workers; goes with --prefill."),
    Flag("router", str, "kv_cache_aware, load_balancing, round_robin or conversation."),
    Flag("inactive_timeout_sec", float, "Give up a worker that is silent for this long."),
    Flag("device", str, "auto, cpu, cuda or cuda:N."),
    Flag("dtype", str, "auto, bfloat16, float16 or float32."),
    Flag("kernels", str, "auto, cpu, cuda or reference."),
    Flag("cpu_threads", int, "Threads for the CPU kernels."),
    Flag("load_format", str, "auto, or dummy for random weights."),
    Flag("revision", str, "A branch, tag or commit of the model.", alias="hf_revision"),
    Flag("tokenizer", str, "Take the tokenizer from this model or folder."),
    Flag("chat_template", str, "A Jinja file, or the template itself."),
    Flag("skip_tokenizer_init", bool, "Load no tokenizer; work on token ids."),
    Flag("watchdog_timeout_sec", float, "End a worker whose step makes no progress for this long."),
    Flag("max_batch_size", int, "Most requests in one step."),
    Flag("max_num_tokens", int, "Most tokens in one step."),
    Flag("max_seq_len", int, "Most tokens of prompt and output together."),
    Flag("disable_overlap_scheduler", bool, "Finish each step before planning the next."),
    Flag(
        "free_gpu_memory_fraction",
        float,
        "Share of free memory for the KV cache.",
        key="kv_cache_config.free_gpu_memory_fraction",
        alias="kv_cache_free_gpu_memory_fraction",
    ),
    Flag("enable_chunked_prefill", bool),
    Flag("tensor_parallel_size", int, alias="tp_size"),
    Flag("pipeline_parallel_size", int, alias="pp_size"),
    Flag("moe_expert_parallel_size", int, alias="ep_size"),
    Flag("enable_attention_dp", bool),
    Flag("kv_cache_dtype", str, key="kv_cache_config.dtype"),
    Flag("quantization", str),
    Flag("max_beam_width", int),
    Flag("backend", str),
    Flag("num_postprocess_workers", int),
    Flag("trust_remote_code", bool),
)
_CONFIG = Flag("config", Path, "A YAML file of options; flags beat it.", alias="extra_llm_api_options")
_ROUTING_KEYS = ("router", "conditional_disagg_config")  # of no use to a member, which has one worker


def engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `options` with the engine's flags.

    The command is called with `options` set to keyword arguments of `LLM`: those that the user gave, already checked.
    One that takes `--server_role` also has a parameter `registry`, for the `disagg_cluster` section of a member's file.
    """

    @functools.wraps(command)
    def with_options(*, config: Path | None, log_level: str | None, **arguments: Any) -> None:
        start_logging(log_level)
        values = read_yaml(config) if config else {}
        if "server_role" in arguments:
            values, arguments["registry"] = _for_member(values, arguments["server_role"])
        for flag in FLAGS:
            if (value := arguments.pop(flag.name)) is not None:
                _override(values, flag.key or flag.name, value)
        layout, options = msgspec.to_builtins(split_options(values, Layout))
        checked = layout | options
        command(**arguments, options={key: value for key, value in checked.items() if key in values})

    signature = inspect.signature(command, eval_str=True)
    parameters = [
        parameter for parameter in signature.parameters.values() if parameter.name not in ("options", "registry")
    ]
    parameters += map(_parameter, (_CONFIG, *FLAGS))
    parameters.append(inspect.Parameter("log_level", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=LogLevel))
    with_options.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options


def start_logging(level: str | None) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("ekiden").setLevel((level or "info").upper())


def _for_member(values: dict[str, Any], server_role: str | None) -> tuple[dict[str, Any], RegistryConfig]:
    """A member's file may be the cluster's own, of which it takes the top level and its section."""
    if not server_role:
        return values, RegistryConfig()
    cluster = parse_cluster(values)
    shared = {key: getattr(cluster.front, key) for key in FrontOptions.__struct_fields__ if key not in _ROUTING_KEYS}
    return cluster.member_values(parse_role(server_role)) | shared, cluster.registry or RegistryConfig()


def _parameter(flag: Flag) -> inspect.Parameter:
    names = [f"--{name}" for name in (flag.name, flag.alias) if name]
    annotation = Annotated[flag.type | None, typer.Option(*names, help=flag.help, hidden=not flag.help)]  # type: ignore[name-defined]
    return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _override(values: dict[str, Any], path: str, value: object) -> None:
    section, _, key = path.rpartition(".")
    if not section:
        values[key] = value
    elif isinstance(inner := values.get(section) or {}, dict):  # anything else is refused later
        values[section] = {**inner, key: value}


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        with path.open("rb") as file:
            values = yaml.safe_load(file)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise StartupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict | None):
        raise StartupError(f"{path} must hold lines of the form 'key: value'")
    return values or {}
