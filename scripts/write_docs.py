"""Rewrite the tables in docs/ that come from the schema and the commands. Each follows a `<!-- table: NAME -->`."""

import re
from collections import defaultdict
from pathlib import Path

import typer

from ekiden import cli
from ekiden.cli.flags import SETTINGS, flag_names
from ekiden.core.cluster_config import ClusterFrontOptions, FleetOptions, RegistryConfig, Servers
from ekiden.core.config import Options
from ekiden.core.foreign import tables
from ekiden.core.schema import all_settings

DOCS = Path(__file__).parent.parent / "docs"
PAGES = (DOCS / "configuration.md", DOCS / "migrating.md")


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def shown(default):
    if default is None or default in ("", ()):
        return ""
    if isinstance(default, bool):
        return f"`{str(default).lower()}`"
    return f"`{default:g}`" if isinstance(default, float) else f"`{default}`"


def options(settings):
    yield "Key", "Default", "Meaning"
    for path, setting in settings:
        flags = [f"--{name}" for name in flag_names(path) if name != path]
        yield f"`{path}`", shown(setting.default), setting.describe() + (f" Also {code(flags)}." if flags else "")


def flags(command):
    """Those that are not options."""
    yield "Flag", "Default", "Meaning"
    option_flags = {name for path in SETTINGS for name in flag_names(path)}
    for flag in typer.main.get_group(cli.app).commands[command].params:
        if flag.opts[0].startswith("-") and not flag.hidden and flag.name not in option_flags:
            yield code(flag.opts), f"`${flag.envvar}`" if flag.envvar else shown(flag.default), flag.help


def lacking():
    yield "Feature", "Asked for by", "Instead"
    keys = defaultdict(list)
    for path, lack in tables.LACKING.items():
        keys[lack].append(path)
    yield from ((lack.feature, code(paths), lack.advice) for lack, paths in keys.items())
    for path, (lack, values) in tables.LACKING_VALUES.items():
        yield lack.feature.format(", ".join(values)), f"`{path}`", lack.advice


def not_needed():
    yield "Under", "Keys"
    keys = defaultdict(list)
    for path in tables.NOT_NEEDED:
        section, _, key = path.rpartition(".")
        keys[f"`{section}`" if section else "The top level"].append(key)
    keys["A cluster's file"] = tables.NOT_NEEDED_BY_FRONT
    yield from ((section, code(names)) for section, names in keys.items())


def pairs(head, names):
    yield head, "Ekiden"
    yield from ((f"`{theirs}`", f"`{ours}`") for theirs, ours in names.items())


def cluster_file():
    yield from ((path, setting) for path, setting in all_settings(ClusterFrontOptions) if path not in SETTINGS)
    yield from (row for row in all_settings(Servers, "context_servers.") if ".router." not in row[0])
    yield from all_settings(RegistryConfig, "disagg_cluster.")


TABLES = {
    "serve": lambda: flags("serve"),
    "disaggregated": lambda: flags("disaggregated"),
    "chat": lambda: (row for row in flags("chat") if row[0] == "Flag" or row not in flags("serve")),
    "worker options": lambda: options(all_settings(Options)),
    "front options": lambda: options(all_settings(FleetOptions)),
    "cluster file": lambda: options(cluster_file()),
    "lacking": lacking,
    "not needed": not_needed,
    "renamed": lambda: pairs("Also written", tables.RENAMED),
    "vllm": lambda: pairs("vLLM", tables.VLLM_NAMES),
}


def with_current_tables(page):
    def table(marker):
        head, *rows = (f"| {' | '.join(row)} |\n" for row in TABLES[marker[2]]())
        return "".join([marker[1], head, "|---" * (head.count("|") - 1) + "|\n", *rows])

    return re.sub(r"(<!-- table: (.+) -->\n)(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_current_tables(path.read_text()))
