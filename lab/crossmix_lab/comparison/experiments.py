"""The rows of a comparison."""

import contextlib
import itertools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from crossmix_common.config.methods import METHODS
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.schema import fold_case

TrainingMode = Literal["federated", "pooled", "fedavg", "untrained"]

DENSITY_RULE = "density-rule"

BASELINES: dict[str, tuple[TrainingMode, str]] = {
    "fedavg": ("fedavg", "plain"),
    "pooled": ("pooled", "plain"),
    "pooled-mini": ("pooled", "mini"),
    DENSITY_RULE: ("untrained", "plain"),
}
"""The training mode and the study's method of each baseline."""

SITES = "sites"
MAX_EXPERIMENTS = 500

ALIASES = {"lambda": "mini.depth", "λ": "mini.depth"}


@dataclass(frozen=True)
class Experiment:
    label: str
    study: StudyConfig
    mode: TrainingMode = "federated"
    sites: int | None = None
    """Train on this many of the cohort's sites."""


def build_experiment(study: StudyConfig, method: str, changes: Mapping[str, Any] | None = None) -> Experiment:
    """Return the row of a method or baseline. `changes` holds settings by dotted key, or `sites`."""
    if method not in (known := [*METHODS, *BASELINES]):
        raise CrossmixError(f"There is no method '{method}'. Use any of: {', '.join(known)}.")
    if method == DENSITY_RULE and study.positive is None:
        raise CrossmixError(
            f"{DENSITY_RULE} scores one class by its opacity. Name that class with --positive."
        )
    changes = dict(changes or {})
    label = " ".join([method, *(f"{key}={value}" for key, value in changes.items())])
    sites = changes.pop(SITES, None)
    if not (sites is None or type(sites) is int):
        raise CrossmixError(f"'{sites}' is not a number of sites. Write --sweep sites=3,5,7.")
    mode, study_method = BASELINES.get(method, ("federated", method))
    values: dict[str, Any] = study.model_dump() | {"method": study_method}
    for key, value in changes.items():
        table, _, name = key.rpartition(".")
        if key in ("method", "seed", "preset", "positive") or (
            table and not isinstance(values.get(table), dict)
        ):
            raise CrossmixError(f"'{key}' cannot be swept. Name a setting such as mini.depth, or sites.")
        (values[table] if table else values)[name] = value
    return Experiment(label, StudyConfig.validate_input(values, f"The row '{label}'"), mode, sites)


def build_experiments(
    study: StudyConfig, methods: Sequence[str], sweeps: Sequence[str] = ()
) -> list[Experiment]:
    """Return a row for each method and each combination of the `KEY=VALUE,VALUE` sweeps that it reads."""
    names = list(
        dict.fromkeys(name for text in methods for name in fold_case(text).replace(",", " ").split())
    )
    if not names:
        raise CrossmixError("--methods lists no method. Write --methods plain,restyle.")
    swept = dict(map(_parse_sweep, sweeps))
    if len(swept) < len(sweeps):
        raise CrossmixError("A setting is swept twice. List all its values in one --sweep.")
    keys = {name: [key for key in swept if _is_read_by(name, key)] for name in names}
    if unused_keys := [key for key in swept if not any(key in used for used in keys.values())]:
        raise CrossmixError(
            f"None of the methods reads {unused_keys[0]}. Add one that does, or drop the sweep."
        )
    experiments = (
        build_experiment(study, name, dict(zip(keys[name], values, strict=True)))
        for name in names
        for values in itertools.product(*(swept[key] for key in keys[name]))
    )
    if len(rows := list(itertools.islice(experiments, MAX_EXPERIMENTS + 1))) > MAX_EXPERIMENTS:
        raise CrossmixError(f"The sweeps make over {MAX_EXPERIMENTS} rows. Sweep fewer values at a time.")
    return list({row.label: row for row in rows}.values())


def _parse_sweep(text: str) -> tuple[str, list[Any]]:
    key, _, listed = map(fold_case, text.partition("="))
    values = [word.strip() for word in listed.split(",") if word.strip()]
    with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError):  # words need no quotes
        values = tomllib.loads(f"values = [{listed}]")["values"]
    if not (key and values):
        raise CrossmixError(f"'{text}' is not a sweep. Write it like mini.depth=2,3,4 or sites=3,5,7.")
    return ALIASES.get(key, key), values


def _is_read_by(method: str, key: str) -> bool:
    """Whether sweeping `key` affects `method`. An unknown method is reported by `build_experiment`."""
    table = key.partition(".")[0]
    if method == DENSITY_RULE:
        return table == "preparation"
    mode, study_method = BASELINES.get(method, ("federated", method))
    if study_method not in METHODS or not any(table in spec.tables for spec in METHODS.values()):
        return True
    return table in METHODS[study_method].tables and (mode == "federated" or table != "partners")
