"""Reading a YAML file, with overrides, into a strict schema."""

import difflib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from crosscoders import InputError
from tdyn.config.limits import within_limit


class Section(BaseModel):
    """A section of a config is frozen, and refuses an unknown key with the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def _written_out(cls, given: Any) -> Any:
        """Expand a short form. By default a lone string is the section's `path`."""
        return {"path": given} if isinstance(given, str | Path) and "path" in cls.model_fields else given

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        given = cls._written_out(given)
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                near = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                hint = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r}; {hint}")
            # pydantic would take YAML's `yes` and `on` for the number 1.
            if isinstance(given[key], bool) and cls.model_fields[key].annotation is not bool:
                raise ValueError(f"{key} is {given[key]}, but it is not a switch")
        return {} if given is None else given

    @field_validator("*", mode="wrap")
    @classmethod
    def _numbers_as_typed(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        """YAML takes `1e5` and `2%` for text."""
        try:
            return validate(given)
        except ValidationError:
            if isinstance(given, str):
                return validate(_as_numbers(given))
            with suppress(ValidationError):
                return validate(_as_numbers(given))
            raise


def _as_numbers(given: Any) -> Any:
    if isinstance(given, list):
        return [_as_numbers(item) for item in given]
    if isinstance(given, dict):
        return {key: _as_numbers(value) for key, value in given.items()}
    if isinstance(given, str) and (number := re.fullmatch(r"(\d*\.?\d+(?:[eE][-+]?\d+)?) ?(%?)", given)):
        return float(number[1]) / (100 if number[2] else 1)
    return given


def beside_config(path: Path | str, info: ValidationInfo) -> Path:
    """Resolve a path from the config file's folder or, where there is no file, from the working directory."""
    return ((info.context or Path.cwd()) / Path(path).expanduser()).resolve()


ConfigPath = Annotated[Path, AfterValidator(beside_config)]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would silently keep the last of two equal keys."""
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        """YAML reads a padded step such as 0100 as octal."""
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def read_config[SectionT: Section](schema: type[SectionT], path: Path | str, overrides: Sequence[str] = ()) -> SectionT:
    """Read a YAML file into the schema, with `overrides` of the form `a.b=value`.

    Relative paths, those in overrides too, start from the file's folder.
    """
    path = Path(path)
    try:
        within_limit("bytes in a config", path.stat().st_size, path)
        with path.open("rb") as file:
            tree = yaml.load(file, _Loader)
        if not isinstance(tree, dict):
            raise InputError(f"{path} must hold `key: value` lines")
        for override in overrides:
            _apply(tree, override)
        return schema.model_validate(tree, context=path.resolve().parent)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read the config {path}: {error}") from error
    except ValidationError as error:
        raise InputError(f"{path}: {describe_errors(error)}") from error


def _apply(tree: dict[str, Any], override: str) -> None:
    keys, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"an override has the form a.b=value, not {override!r}")
    *parents, last = keys.strip().split(".")
    for key in parents:
        branch = tree.get(key) or {}
        tree[key] = {"path": branch} if isinstance(branch, str) else branch
        tree = tree[key]
        if not isinstance(tree, dict):
            raise InputError(f"cannot set {keys}: {key} has no keys")
    tree[last] = yaml.load(value, _Loader)


def describe_errors(error: ValidationError) -> str:
    return "; ".join(map(_describe, error.errors()))


def _describe(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    else:
        message = error["msg"] + ("" if error["type"] == "missing" else f" (got {error['input']!r})")
    return f"{key}: {message}" if key else message
