"""Translate the `class_name` dictionaries and YAML of Great Expectations into our definitions."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from sql_source.checks.limits import refuse_excess, too_deep
from sql_source.core.errors import ConfigError, unknown
from sql_source.explore.assets.files import READABLE
from sql_source.explore.assets.splitters import DatePart
from sql_source.explore.assets.sql import checked
from sql_source.sources.files import Folder, ReaderOptions

Settings = dict[str, Any]

_LONGEST_YAML = 1_000_000  # characters
_MOST_VALUES = 200_000  # with every alias expanded

_ENGINES = ("SqlAlchemyExecutionEngine", "PandasExecutionEngine", "SparkDFExecutionEngine")
_CONNECTORS = (
    *(
        f"{how}Asset{what}DataConnector"
        for how in ("Inferred", "Configured")
        for what in ("Sql", "Filesystem", "S3")
    ),
    "RuntimeDataConnector",
)
_LOGINS = ("connection_string", "credentials", "url", "engine")
_LABELS = ("class_name", "module_name", "name", "id")
_BATCHING = ("splitter_method", "splitter_kwargs", "sampling_method", "sampling_kwargs", "sorters")
_READING = ("sorters", "reader_options", "reader_method", "batch_spec_passthrough")
# Great Expectations' name for each setting, and ours.
_NAMING = {
    "data_asset_name_prefix": "prefix",
    "data_asset_name_suffix": "suffix",
    "include_schema_name": "include_schema_name",
}
_INFERRING = {
    **_NAMING,
    "included_tables": "include",
    "excluded_tables": "exclude",
    "skip_inapplicable_tables": "skip_inapplicable",
}
_DIRECTIVES = {
    "schema_name": "schema",
    "ignore_information_schemas_and_system_tables": "ignore_system",
    "system_tables": "system_tables",
    "information_schemas": "information_schemas",
    "include_views": "views",
}
_TABLE = {"table_name": "table", "schema_name": "schema", "query": "query"}
_MATCHING = {"glob_directive": "glob", "pattern": "pattern", "group_names": "group_names"}


def from_yaml(text: str) -> Settings:
    """A datasource's settings. The YAML may also nest them under its name, or hold one connector alone."""
    import yaml

    class Loader(yaml.SafeLoader):
        """A safe loader that also reads what `yaml.dump` writes for a tuple and a `DatePart`."""

        def construct_document(self, node: yaml.Node) -> Any:
            refuse_excess("The YAML", node, parts, _MOST_VALUES)  # before `<<` copies anything
            return super().construct_document(node)

    def parts(node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            return [part for pair in node.value for part in pair]
        return node.value if isinstance(node, yaml.SequenceNode) else []

    if len(text) > _LONGEST_YAML:
        raise ConfigError(
            f"The YAML has over {_LONGEST_YAML:,} characters. Let a connector infer the assets."
        )
    python, date_part = "tag:yaml.org,2002:python", f"{DatePart.__module__}.DatePart"
    Loader.add_constructor(f"{python}/tuple", Loader.yaml_constructors["tag:yaml.org,2002:seq"])
    Loader.add_constructor(f"{python}/object/apply:{date_part}", lambda _, node: node.value[0].value)
    try:
        found = yaml.load(text, Loader)
    except RecursionError:
        raise too_deep("The YAML") from None
    except yaml.YAMLError as error:  # its own message quotes the line, which may hold a password
        mark = getattr(error, "problem_mark", None)
        raise ConfigError(
            f"The YAML is not valid{f' at line {mark.line + 1}' if mark else ''}. "
            "Check the indentation, and quote any text that starts with * or holds ': '."
        ) from None
    config = _settings("the YAML", found)
    if len(config) == 1 and isinstance(inner := next(iter(config.values())), dict) and "class_name" in inner:
        config = {"name": next(iter(config)), **inner}
    if str(config.get("class_name")).endswith("DataConnector"):
        return {"data_connectors": {config.get("name", "default"): config}}
    return config


def datasource(given: Mapping[str, Any]) -> Settings:
    refuse_excess("The datasource", given, most_values=_MOST_VALUES)
    _class_name("datasource", {"class_name": "Datasource", **given}, ["Datasource"])
    config = _settings("the datasource", given, ["execution_engine", "data_connectors"])
    engine = _settings("execution_engine", config.get("execution_engine", {"class_name": _ENGINES[1]}))
    is_sql = _class_name("execution engine", engine, _ENGINES) == _ENGINES[0]
    definition = _database(engine) if is_sql else _renamed(engine, {"boto3_options": "s3_options"})
    connectors = _settings("data_connectors", config.get("data_connectors", {}))
    return definition | {
        "connectors": {name: _connector(name, each, is_sql) for name, each in connectors.items()}
    }


def batching(config: Mapping[str, Any]) -> Settings:
    """The splitter, sampler, sorters and reader options among an asset's settings."""
    config = {**config, **config.get("batch_spec_passthrough", {})}
    found: Settings = {}
    for ours, theirs in (("splitter", "splitter"), ("sampler", "sampling")):
        if method := config.get(f"{theirs}_method"):
            found[ours] = checked(ours, {"method": method, **config.get(f"{theirs}_kwargs", {})})
    if sorters := config.get("sorters"):
        found["sorters"] = list(map(_sorter, sorters))
    options = dict(config.get("reader_options") or {})
    if method := config.get("reader_method"):
        options["format"] = {"json": "jsonl", "table": "csv"}.get(kind := method.removeprefix("read_"), kind)
    return found | ({"reader_options": ReaderOptions.plain(options)} if options else {})


def _database(engine: Settings) -> Settings:
    logins = [engine[key] for key in _LOGINS if key in engine]
    if len(logins) != 1:
        raise ConfigError("The execution_engine needs either connection_string or credentials. Give one.")
    # We never create a temporary table, so a read-only login is enough.
    options = {
        key: value for key, value in engine.items() if key not in (*_LOGINS, *_LABELS, "create_temp_table")
    }
    login = logins[0]
    if isinstance(login, Mapping):
        login = {"url" if key == "connection_string" else key: v for key, v in _settings("", login).items()}
        options |= {"connect_args": login.pop("connect_args")} if "connect_args" in login else {}
    return {"credentials": login, "engine_kwargs": options}


def _connector(name: str, given: Any, is_sql: bool) -> Settings:
    config = _settings(f"the data connector {name}", given)
    kind = _class_name("data connector class", config, _CONNECTORS)
    if kind == "RuntimeDataConnector":
        return {"runtime": True}
    if ("Sql" in kind) != is_sql:
        raise ConfigError(f"The {kind} {name} needs the {_ENGINES[is_sql]} as its execution_engine.")
    return (_tables if is_sql else _files)(f"the data connector {name}", config, kind.startswith("Inferred"))


def _tables(where: str, config: Settings, inferred: bool) -> Settings:
    own = [*_INFERRING, "introspection_directives"] if inferred else [*_NAMING, "assets"]
    _settings(where, config, [*own, *_BATCHING])
    if inferred:
        directives = _settings(
            "introspection_directives", config.get("introspection_directives", {}), _DIRECTIVES
        )
        rule = _renamed(config, _INFERRING) | _renamed(directives, _DIRECTIVES) | batching(config)
        return {"infer": {"include_schema_name": False, **rule}}
    assets = {}
    for name, given in _settings("assets", config.get("assets", {})).items():
        asset = config | _settings(f"the asset {name}", given or {}, [*_TABLE, *_NAMING, *_BATCHING, "type"])
        table = _renamed(asset if "query" in asset else {"table_name": name, **asset}, _TABLE)
        if (
            asset.get("include_schema_name")
            and "schema" in table
            and not name.startswith(f"{table['schema']}.")
        ):
            name = f"{table['schema']}.{name}"
        full_name = (
            f"{asset.get('data_asset_name_prefix', '')}{name}{asset.get('data_asset_name_suffix', '')}"
        )
        assets[full_name] = table | batching(asset)
    return {"assets": assets}


def _files(where: str, config: Settings, inferred: bool) -> Settings:
    places = ["base_directory", "bucket", "prefix", "boto3_options", "delimiter", "max_keys"]
    _settings(where, config, [*places, *_READING, "glob_directive", "default_regex", "assets"])
    if "base_directory" not in config and "bucket" not in config:
        raise ConfigError(f"Give {where} a base_directory, or for S3 a bucket.")
    folder = str(config.get("base_directory") or f"s3://{config['bucket']}/{config.get('prefix', '')}")
    defaults = config | _settings("default_regex", config.get("default_regex", {}), _MATCHING)
    definition = {"folder": folder, **_renamed(config, {"boto3_options": "s3_options"})}
    if inferred:
        return definition | {
            "infer": _file_asset({"pattern": f"(?P<data_asset_name>.*){READABLE}", **defaults})
        }
    assets = {}
    for name, given in _settings("assets", config.get("assets", {})).items():
        own = _settings(f"the asset {name}", given or {}, [*places, *_READING, *_MATCHING, "default_regex"])
        inner = _inside(folder, str(own.get("base_directory") or own.get("prefix") or "."))
        assets[name] = {"folder": inner, **_file_asset(defaults | own.get("default_regex", {}) | own)}
    return definition | _renamed(config, {"glob_directive": "glob"}) | {"assets": assets}


def _file_asset(config: Settings) -> Settings:
    asset = _renamed(config, _MATCHING) | batching(config)
    if "pattern" in asset:
        asset["pattern"] = whole_name_pattern(asset["pattern"])
    return asset


def whole_name_pattern(pattern: str) -> str:
    """Their patterns need only match the start of a name, but one that ends in a suffix must match all."""
    return pattern if "\\." in pattern else f"{pattern}.*"


def _inside(base: str, inner: str) -> str:
    """An asset's folder from the base, even if it was written with the base's own name in front."""
    outer, parts = PurePosixPath(base).parts, PurePosixPath(inner).parts
    if inner.startswith("/") or (not base.startswith("s3://") and Path(Folder(base).path, inner).is_dir()):
        return inner
    repeated = max((n for n in range(1, len(parts) + 1) if outer[-n:] == parts[:n]), default=0)
    return posixpath.join(*parts[repeated:] or ["."])


def _sorter(given: Any) -> str:
    if isinstance(given, str):
        return given
    config = {"class_name": "NumericSorter", **_settings("a sorter", given, ["orderby", "datetime_format"])}
    _class_name("sorter", config, ["NumericSorter", "LexicographicSorter", "DateTimeSorter"])
    if "name" not in config or not config.get("datetime_format", "%Y").startswith("%Y"):
        raise ConfigError(
            "A sorter needs a name, and dates that start with the year. Sort by each part instead."
        )
    return f"{'-' if config.get('orderby') == 'desc' else '+'}{config['name']}"


def _settings(where: str, given: Any, known: Iterable[str] | None = None) -> Settings:
    """A dictionary without its empty settings. An asset may be empty, and is kept."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"Write {where} as keys with values, not as a {type(given).__name__}.")
    config = {str(key): value for key, value in given.items() if value is not None or where == "assets"}
    for key in () if known is None else config.keys() - {*known, *_LABELS}:
        raise unknown("setting", key, known or (), where)
    return config


def _class_name(kind: str, config: Mapping[str, Any], known: Sequence[str]) -> str:
    if (name := config.get("class_name")) not in known:
        raise unknown(kind, name, known)
    return str(name)


def _renamed(config: Mapping[str, Any], names: Mapping[str, str]) -> Settings:
    return {ours: config[theirs] for theirs, ours in names.items() if theirs in config}
