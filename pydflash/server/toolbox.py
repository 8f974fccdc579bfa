"""The tools of a request to the Responses API, as the plain functions that a chat template knows."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import ConfigDict, Field

from pydflash.server import builtin_tools
from pydflash.server.custom_tools import CustomTool
from pydflash.server.errors import refuse
from pydflash.server.fields import Fields, note_ignored

Json = dict[str, Any]


class Key(NamedTuple):
    """What tells a tool from all others. A built-in tool has only a type."""

    type: str
    name: str = ""
    namespace: str = ""

    @property
    def function_name(self) -> str:
        gap = "__" if self.namespace and not self.namespace.endswith("_") else ""
        return f"{self.namespace}{gap}{self.name or self.type}"


_ALL = Key("")


class Reference(Fields):
    model_config = ConfigDict(extra="allow")

    type: str
    name: str = ""
    namespace: str = ""

    @property
    def key(self) -> Key:
        return Key(self.type, self.name, self.namespace)


class Skill(Fields):
    name: str
    description: str
    path: str


class Environment(Fields):
    type: str = "local"
    skills: list[Skill] = Field(default_factory=list)

    @classmethod
    def _known(cls, data: Json) -> Json:
        return data if data.get("type") == "local" else data | {"skills": []}


class Tool(Reference):
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    defer_loading: bool = False
    tools: list["Tool"] = Field(default_factory=list)
    """Of a namespace."""
    execution: str = "server"
    environment: Environment = Environment()

    @classmethod
    def _known(cls, data: Json) -> Json:
        if data.get("execution") != "server":
            builtin_tools.check_supported(str(data.get("type")))
        if data.get("type") in ("function", "custom", "namespace") and not data.get("name"):
            raise ValueError("it needs a name")
        return data

    def as_function(self) -> Json | None:
        """None for a tool that the vendor's servers would run."""
        own = self.model_dump(include={"description", "parameters", "strict"}, exclude_defaults=True)
        if self.type == "function":
            return own
        if self.type == "custom":
            return CustomTool.of(self.model_dump()).as_function()
        if self.type == "tool_search":
            return builtin_tools.OPENAI[self.type] | own if self.execution == "client" else None
        if self.type not in builtin_tools.OPENAI or self.environment.type != "local":
            return None
        function = builtin_tools.OPENAI[self.type]
        skills = (f"\nThe skill {s.name} is at {s.path}: {s.description}" for s in self.environment.skills)
        # These are strict, since their calls go back to the client as typed objects.
        return function | {"description": function["description"] + "".join(skills), "strict": True}


class Toolbox:
    """Holds every tool that the request declares. Its items can switch each on and off."""

    def __init__(self, tools: list[Tool]) -> None:
        self._functions: dict[Key, Json] = {}
        self._keys: dict[str, Key] = {}
        self._namespaces: dict[str, str] = {}
        self._switches: dict[Key, tuple[int, bool]] = {_ALL: (-1, False)}
        self._order = itertools.count()
        # Without the client's search, nothing could ever load a deferred tool.
        self.add(tools, defer=any((tool.type, tool.execution) == ("tool_search", "client") for tool in tools))

    def add(self, tools: Iterable[Tool], namespace: str = "", *, defer: bool = False) -> list[str]:
        """Returns the names of their functions."""
        names = []
        for tool in tools:
            if tool.type == "namespace":
                self._namespaces[tool.name] = tool.description
                names += self.add(tool.tools, tool.name, defer=defer)
            elif (function := tool.as_function()) is None:
                note_ignored("tool of the type", [tool.type])
            else:
                key = Key(tool.type, tool.name, namespace)
                if self._keys.setdefault(key.function_name, key) != key:
                    raise refuse("tools", f"two of them would be the function {key.function_name}")
                self._functions[key] = function | {"name": key.function_name}
                self.switch(key, not (defer and tool.defer_loading))
                names.append(key.function_name)
        return names

    def switch(self, key: Key, on: bool) -> None:
        self._switches[key] = next(self._order), on

    def switch_all_off(self) -> None:
        self.switch(_ALL, False)

    def key(self, function_name: str) -> Key:
        return self._keys.get(function_name, Key("function", function_name))

    def chat_tools(self) -> list[Json]:
        """Those that are on. The first function of a namespace carries its description."""
        introductions, tools = self._namespaces.copy(), []
        for key, function in self._functions.items():
            scopes = _ALL, Key("namespace", key.namespace), key
            _, on = max(self._switches[scope] for scope in scopes if scope in self._switches)
            if not on:
                continue
            if introduction := introductions.pop(key.namespace, ""):
                function = function | {"description": f"{introduction}\n\n{function.get('description', '')}"}
            tools.append({"type": "function", "function": function})
        return tools
