"""The engine's flags, declared once for every command that starts a model."""

import functools
import inspect
import logging
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from ekiden.cli.yaml_file import load_yaml, read_yaml
from ekiden.core.cluster_config import (
    CLUSTER_SECTIONS,
    FleetOptions,
    FrontOptions,
    RegistryConfig,
    parse_cluster,
    parse_role,
    split_options,
)
from ekiden.core.config import Options
from ekiden.core.errors import StartupError
from ekiden.core.foreign.tables import RENAMED, VLLM_NAMES
from ekiden.core.foreign.translate import translate
from ekiden.core.schema import all_settings, overlay

Command = Callable[..., None]

MODEL_HELP = "A Hugging Face model name, or a folder."

# With TensorRT-LLM's further names.
_LOG_LEVELS = {name: name for name in ("debug", "info", "warning", "error")}
_LOG_LEVELS |= {"trace": "debug", "verbose": "debug", "internal_error": "critical"}

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
LogLevel = Annotated[str | None, typer.Option("-l", "--log_level", help="debug, info (the default), warning or error.")]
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


SETTINGS = dict((*all_settings(Options), *all_settings(FleetOptions)))
_ROUTING_KEYS = ("router", "conditional_disagg_config")  # of no use to a member, which has one worker


def flag(name: str, kind: Any, *aliases: str, help: str = "", on_by_default: bool = False) -> inspect.Parameter:
    """One with no `help` is hidden. It is taken only so that it can be answered by name."""
    names = [f"--{name}/--no_{name}" if on_by_default else f"--{name}", *aliases]
    annotation = Annotated[kind | None, typer.Option(*names, help=help, hidden=not help)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def flag_names(path: str) -> list[str]:
    """A key of the top level is a flag under its own name, and any key under its short ones."""
    return [name for name in (path, *(old for old, new in RENAMED.items() if new == path)) if "." not in name]


def _help_for(path: str) -> str:
    setting = SETTINGS[path]
    return setting.describe().replace("`", "") + (f"  [default: {setting.default}]" if setting.default else "")


def _option_flag(path: str) -> inspect.Parameter:
    (name, *others), setting = flag_names(path), SETTINGS[path]
    aliases = (f"--{other}" for other in others)
    return flag(name, setting.flag_type, *aliases, help=_help_for(path), on_by_default=setting.default is True)


_THEIR_VALUES = """agent_percentage agent_types backend cluster_size context_parallel_size cp_size custom_module_dirs
    custom_tokenizer gpus_per_node grpc_protocol max_beam_width media_io_kwargs
    metadata_server_config_file middleware moe_cluster_parallel_size
    num_input_processor_workers num_media_load_workers num_postprocess_workers num_serve_frontends otlp_traces_endpoint
    post_processor_hook report_addr video_pruning_rate
    visual_gen_args"""
_THEIR_SWITCHES = """allow_request_chat_template enable_locality_domains enable_sleep_mode
    enable_visual_gen fail_fast_on_attention_window_too_large grpc no_telemetry telemetry trust_remote_code"""
_SERVER_FLAGS = (
    *map(_option_flag, ("max_pending_requests", "drain_timeout_sec")),
    flag("allowed_hosts", list[str], "--allowed_host", help=f"{_help_for('allowed_hosts')} May be repeated."),
)
_SERVER_KEYS = [one.name for one in _SERVER_FLAGS]
_OPTION_FLAGS = (
    *(_option_flag(path) for path in SETTINGS if flag_names(path) and path not in _SERVER_KEYS),
    *(flag(name, str) for name in _THEIR_VALUES.split()),
    *(flag(name, bool) for name in _THEIR_SWITCHES.split()),
    *(flag(name, SETTINGS[ours].flag_type) for name, ours in VLLM_NAMES.items() if "." not in name),
)
_SOURCE_FLAGS = (
    flag("config", Path, "--extra_llm_api_options", help="A YAML file of options. Flags beat it."),
    flag("set", list[str], help="KEY=VALUE for any option, such as kv_cache_config.max_tokens=4096. It beats flags."),
    inspect.Parameter("log_level", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=LogLevel),
)


def engine_flags(command: Command) -> Command:
    """Replace a command's parameter `options` with the engine's flags.

    The command is called with `options` set to keyword arguments of `LLM`: those that the user gave, already checked.
    One that has a parameter `registry` is a server. It gets a server's flags too, and in `registry` the section
    `disagg_cluster` of a member's file.
    """
    is_server = "registry" in inspect.signature(command).parameters
    option_flags = (*_SERVER_FLAGS, *_OPTION_FLAGS) if is_server else _OPTION_FLAGS

    @functools.wraps(command)
    def with_options(*, config: Path | None, log_level: str | None, **arguments: Any) -> None:
        start_logging(log_level)
        flags = pop_given(arguments, option_flags)
        values = read_yaml(config) if config else {}
        if is_server:
            values, arguments["registry"] = _for_member(values, arguments["server_role"])
        if misplaced := values.keys() & arguments.keys():  # vLLM's files may hold any flag
            raise StartupError(f"{config} has {min(misplaced)!r}, which can be given only on the command line")
        sources = (values, flags, dict(map(_assignment, arguments.pop("set") or ())))
        values = functools.reduce(overlay, map(translate, sources))
        of_fleet, of_workers = msgspec.to_builtins(split_options(values, FleetOptions))
        command(**arguments, options=_only(values, of_fleet | of_workers))

    return add_flags(with_options, (*_SOURCE_FLAGS, *option_flags))


def add_flags(command: Command, flags: Iterable[inspect.Parameter]) -> Command:
    """Show typer these flags in place of the command's parameters that are keyword-only or `**`."""
    signature = inspect.signature(command, eval_str=True)
    parameters = [*(one for one in signature.parameters.values() if one.kind < one.KEYWORD_ONLY), *flags]
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def pop_given(arguments: dict[str, Any], flags: Iterable[inspect.Parameter]) -> dict[str, Any]:
    return {one.name: value for one in flags if (value := arguments.pop(one.name)) not in (None, [])}


def start_logging(level: str | None) -> None:
    if (name := _LOG_LEVELS.get((level or "info").lower())) is None:
        raise StartupError(f"--log_level takes debug, info, warning or error, not {level!r}")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("ekiden").setLevel(name.upper())


def _only(given: Any, checked: Any) -> Any:
    """Without the defaults, in sections too: a command may have others, as `simulate` has those of its reports."""
    if isinstance(given, dict) and isinstance(checked, dict):
        return {key: _only(value, checked[key]) for key, value in given.items()}
    return checked


def _for_member(values: dict[str, Any], server_role: str | None) -> tuple[dict[str, Any], RegistryConfig]:
    """A member's file may be the cluster's own, of which it takes the top level and its section."""
    if not server_role:
        if values.keys() & set(CLUSTER_SECTIONS):
            raise StartupError("the --config file is a cluster's; add --server_role, or run `ekiden disaggregated`")
        return values, RegistryConfig()
    cluster = parse_cluster(values)
    shared = {key: getattr(cluster.front, key) for key in FrontOptions.__struct_fields__ if key not in _ROUTING_KEYS}
    return cluster.member_values(parse_role(server_role)) | shared, cluster.registry or RegistryConfig()


def _assignment(text: str) -> tuple[str, Any]:
    path, equals, value = text.partition("=")
    if not equals:
        raise StartupError(f"--set takes KEY=VALUE, not {text!r}")
    return path.strip(), load_yaml(value, f"--set {path}")
