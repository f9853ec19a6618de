"""Frozen, typed records, and reading them from the files that users edit."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically

MAX_CONFIG_BYTES = 1 << 20

Name = Annotated[str, StringConstraints(min_length=1, max_length=64, pattern=r"^[^\x00-\x1f\x7f/\\]+$")]
"""The name of a site, class or study."""


def fold_case(text: Any) -> Any:
    """People type `COVID`, `Covid ` and `covid` for the same thing."""
    return text.strip().lower() if isinstance(text, str) else text


class FrozenModel(BaseModel):
    """An immutable record that refuses unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    RENAMED_KEYS: ClassVar[Mapping[str, str]] = {}
    """Current dotted key by former key, for error messages."""

    @classmethod
    def validate_input(cls, values: Mapping[str, Any], source: object) -> Self:
        """Validate what a user typed into `source`, and list every problem at once."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = "".join(f"\n  - {cls._describe_error(detail)}" for detail in error.errors())
            raise CrossmixError(f"{source} needs correcting:{details}") from None

    @classmethod
    def _describe_error(cls, detail: Mapping[str, Any]) -> str:
        key = ".".join(map(str, detail["loc"]))
        if detail["type"] != "extra_forbidden":
            message = detail["msg"].removeprefix("Value error, ")
            return f"{key}: {message}" if key else message
        if key in cls.RENAMED_KEYS:
            return f"'{key}' is now called '{cls.RENAMED_KEYS[key]}'. Rename it."
        if suggestions := cls._suggest_keys(key.lower()):
            return f"unknown key '{key}'. Did you mean {' or '.join(map(repr, suggestions))}?"
        table = key.rpartition(".")[0]
        siblings = [name.rpartition(".")[2] for name in cls._list_keys() if name.rpartition(".")[0] == table]
        return f"unknown key '{key}'. Remove it, or use one of: {', '.join(siblings or cls.model_fields)}."

    @classmethod
    def _suggest_keys(cls, key: str) -> list[str]:
        """Return a near spelling in the same table, or the same name above or below a table header."""
        table, _, name = key.rpartition(".")
        known = [other.rpartition(".") for other in cls._list_keys()]
        siblings = [other for other_table, _, other in known if other_table == table]
        if matches := [other for other in siblings if _is_typo(name, other)]:
            return [f"{table}.{match}".lstrip(".") for match in matches]
        return ["".join(parts) for parts in reversed(known) if parts[2] == name and not (table and parts[0])]

    @classmethod
    def _list_keys(cls) -> list[str]:
        keys = list(cls.model_fields)
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, FrozenModel):
                keys += [f"{name}.{key}" for key in field.annotation._list_keys()]
        return keys


def _is_typo(typed: str, key: str) -> bool:
    """Whether they differ only in separators and one keystroke. More than that often changes the meaning."""
    first, second = (re.sub(r"[\W_]", "", text) for text in (typed, key))
    if abs(len(first) - len(second)) > 1:
        return False
    # An insertion, deletion, substitution or transposition is undone by deleting a letter from each.
    variants = [{text[:i] + text[i + 1 :] for i in range(len(text) + 1)} for text in (first, second)]
    return not variants[0].isdisjoint(variants[1])


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise CrossmixError(f"{path} is over 1 MiB, too large for a config. Check that it is the right file.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise CrossmixError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CrossmixError(f'{path} is not valid TOML: {error}. Write lines like key = "text".') from None


def write_toml(path: Path, values: Mapping[str, Any]) -> None:
    """Write atomically. Text with line breaks is written as a multi-line string."""
    import tomlkit  # slow to import, and few commands write

    items = {
        key: tomlkit.string(value, multiline=True) if isinstance(value, str) and "\n" in value else value
        for key, value in values.items()
    }
    write_atomically(path, tomlkit.dumps(items).encode())


def flatten_keys(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `{"training": {"rounds": 5}}` to `{"training.rounds": 5}`."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def nest_keys(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten_keys`."""
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        table, _, name = key.rpartition(".")
        (tables.setdefault(table, {}) if table else tables)[name] = value
    return tables
