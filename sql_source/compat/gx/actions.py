"""What a checkpoint does with its result: update Data Docs, post to Slack, or run the user's own code."""

from __future__ import annotations

import copy
import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from sql_source.checks.declare import one_of
from sql_source.compat.gx.errors import left_out
from sql_source.core.errors import ConfigError, unknown
from sql_source.explore.definitions import is_reference
from sql_source.report import slack

log = logging.getLogger("sql_source")

OWN_ACTION = "Subclass ValidationAction, and do it in `run`."
_NOTIFY_ON = ("all", "success", "failure", "info", "warning", "critical")


class ActionHost(Protocol):
    """What an action needs of the context."""

    def expand(self, value: Any) -> Any: ...

    def build_data_docs(self, site_names: Sequence[str] | None = None) -> dict[str, str]: ...


class ActionContext:
    """What the actions before this one returned."""

    def __init__(self) -> None:
        self.data: list[tuple[ValidationAction, Any]] = []

    def filter_results(self, class_: type[ValidationAction]) -> list[Any]:
        return [result for action, result in self.data if isinstance(action, class_)]


class ValidationAction:
    """A subclass has a `type` of its own, and `run`. Its annotated attributes are its arguments."""

    type: str
    name: str

    _classes: ClassVar[dict[str, Any]] = {}  # by type
    _host: ActionHost

    def __init__(self, **settings: Any) -> None:
        for name in settings.keys() - (fields := self._fields()):
            raise unknown("argument", name, fields, self.__class__.__name__)
        if lacking := [name for name in fields if name not in settings and not hasattr(self, name)]:
            raise ConfigError(f"{self.__class__.__name__} needs {' and '.join(lacking)}.")
        defaults = {name: copy.copy(getattr(self, name)) for name in fields if name not in settings}
        vars(self).update(defaults | settings)
        self._given = {"type", *settings}

    def __init_subclass__(cls) -> None:
        if "type" in vars(cls):
            cls._classes[cls.type] = cls

    def __repr__(self) -> str:
        return f"<{self.__class__.__name__} {self.name}>"  # its settings may be secrets

    def run(self, checkpoint_result: Any, action_context: ActionContext | None = None) -> Any:
        raise NotImplementedError(f"Give {self.__class__.__name__} a method `run`.")

    def to_definition(self) -> dict[str, Any]:
        """What could be a secret goes under `credentials`, which a project keeps in `secrets.toml`."""
        if self._classes.get(self.type) is not self.__class__:
            raise ConfigError(f"{self.__class__.__name__} cannot be saved. Give it a `type` of its own.")
        definition: dict[str, Any] = {"credentials": {}}
        for name in self._fields():
            value = getattr(self, name)
            if name in self._given or value != getattr(self.__class__, name):
                is_public = name in ("type", "name", "notify_on", "site_names") or is_reference(value)
                is_public = is_public or isinstance(value, int | float | None)
                (definition if is_public else definition["credentials"])[name] = value
        return definition

    @classmethod
    def of(cls, definition: Mapping[str, Any]) -> ValidationAction:
        if (type_ := definition.get("type")) not in cls._classes:
            raise left_out(f"The action {type_}", f"{OWN_ACTION} Import that class before its checkpoint.")
        settings = {**definition, **definition.get("credentials", {})}
        if settings.get("credentials") is definition.get("credentials"):
            settings.pop("credentials", None)
        action: ValidationAction = cls._classes[type_](**settings)
        return action

    def _fields(self) -> list[str]:
        annotated = (name for each in self.__class__.__mro__[::-1] for name in inspect.get_annotations(each))
        return [name for name in dict.fromkeys(annotated) if not name.startswith("_")]


class UpdateDataDocsAction(ValidationAction):
    type: str = "update_data_docs"
    site_names: Sequence[str] = ()

    def run(self, checkpoint_result: Any, action_context: ActionContext | None = None) -> Any:
        sites = self._host.build_data_docs(self.site_names)
        return dict.fromkeys(checkpoint_result.run_results, sites)


class SlackNotificationAction(ValidationAction):
    """Posts our message, which always lists the failed expectations, and holds no value from any row."""

    type: str = "slack"
    slack_webhook: str = ""
    notify_on: str = "all"
    show_failed_expectations: bool = True
    notify_with: Any = None

    def __init__(self, **settings: Any) -> None:
        unused = {name: settings.pop(name, None) for name in ("slack_token", "slack_channel", "renderer")}
        if unused["slack_token"] or not settings.get("slack_webhook"):
            raise left_out("A Slack action with no slack_webhook", "Give the URL of an incoming webhook.")
        super().__init__(**settings)
        one_of("notify_on", self.notify_on, _NOTIFY_ON)

    def run(self, checkpoint_result: Any, action_context: ActionContext | None = None) -> Any:
        worst = checkpoint_result.get_max_severity_failure()
        if self.notify_on not in ("all", "failure" if worst else "success", worst):
            return {"slack_notification_result": "none required"}
        try:
            webhook = str(self._host.expand(self.slack_webhook))
            slack.post_validation(webhook, "slack_webhook", checkpoint_result.to_record())
        except (ConfigError, ConnectionError) as error:
            log.warning("Slack was not notified. %s", error)
            return {"slack_notification_result": None}
        return {"slack_notification_result": "Slack notification succeeded."}
