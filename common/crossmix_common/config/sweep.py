"""The `[sweep]` table: settings with several values. One approval covers a run of every combination."""

import itertools
import json
import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, field_validator

from crossmix_common.core.schema import FrozenModel, Name, flatten_keys, fold_case

MAX_SWEEP_RUNS = 100
SITE_KEYS = ("evaluation_sites", "validation_sites")
SWEEPABLE_KEYS = ("seed", *SITE_KEYS)
SWEEPABLE_TABLES = ("training", "network", "restyle", "mini")
FIXED_KEYS = ("network.kind", "network.pretrained")
"""Like the keys of other tables, these change what a site runs or shares, so it approves one value."""


class SweepAxis(FrozenModel):
    key: Name
    """The dotted key of a setting."""
    values: Annotated[
        tuple[Annotated[JsonValue, BeforeValidator(fold_case)], ...],
        Field(min_length=1, max_length=MAX_SWEEP_RUNS),
    ]

    @field_validator("key")
    @classmethod
    def _check_key(cls, key: str) -> str:
        if key in FIXED_KEYS or not (key in SWEEPABLE_KEYS or key.rpartition(".")[0] in SWEEPABLE_TABLES):
            raise ValueError(
                f"'{key}' cannot be swept. Sweep {', '.join(SWEEPABLE_KEYS)} or a key of "
                f"{', '.join(f'[{table}]' for table in SWEEPABLE_TABLES)} "
                f"other than {' and '.join(FIXED_KEYS)}"
            )
        return key


def _convert_table(table: Any) -> Any:
    if not isinstance(table, Mapping):
        return table
    settings = sorted(flatten_keys(table).items())
    for key, values in settings:
        if not isinstance(values, list | tuple):
            raise ValueError(f"{key} is {values!r}. Give a list of values, as in {key} = [{values!r}]")
    return [{"key": key, "values": json.loads(json.dumps(values, default=str))} for key, values in settings]


def _check_size(axes: tuple[SweepAxis, ...]) -> tuple[SweepAxis, ...]:
    if (run_count := count_runs(axes)) > MAX_SWEEP_RUNS:
        raise ValueError(
            f"it has {run_count:,} combinations, over the limit of {MAX_SWEEP_RUNS}. Remove values"
        )
    if len({axis.key for axis in axes}) < len(axes):
        raise ValueError("it lists a key twice. Remove one")
    return axes


Sweep = Annotated[tuple[SweepAxis, ...], BeforeValidator(_convert_table), AfterValidator(_check_size)]


class SweepTable(FrozenModel):
    """Validates `[sweep]` before the rest of a study, whose settings depend on it."""

    sweep: Sweep = ()


def count_runs(sweep: Sweep) -> int:
    return math.prod(len(axis.values) for axis in sweep)


def list_combinations(sweep: Sweep) -> list[dict[str, Any]]:
    """Return the swept settings of each run, by dotted key. An empty sweep has one empty combination."""
    keys = [axis.key for axis in sweep]
    combinations = itertools.product(*(axis.values for axis in sweep))
    return [dict(zip(keys, values, strict=True)) for values in combinations]
