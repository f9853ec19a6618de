"""A study: the settings that sites approve."""

import hashlib
import json
import math
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from crossmix_common.config import migrations
from crossmix_common.config.cohort import CohortConfig
from crossmix_common.config.labels import LabelMap
from crossmix_common.config.methods import MethodConfig
from crossmix_common.config.network import WINDOWS_HU, NetworkConfig
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.config.presets import DEFAULT_PRESET, PRESETS, select_preset
from crossmix_common.config.reuse import MAX_MODELS, Lineage, ModelReference
from crossmix_common.config.sweep import Sweep, SweepTable, list_combinations
from crossmix_common.config.training import TrainingConfig
from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.plugins import METHOD_GROUP, NETWORK_GROUP, get_plugin_name
from crossmix_common.core.schema import Name, flatten_keys, fold_case, nest_keys, read_toml

MAX_SITES = 200
MAX_CLASSES = 32
MAX_VALIDATION_POINTS = 100

ClassName = Annotated[Name, BeforeValidator(fold_case)]
ParticipantKeys = Annotated[dict[Name, Annotated[bytes, Field(max_length=512)]], Field(max_length=MAX_SITES)]
"""Each site's public key, by name."""


OPERATIONAL_SETTINGS = {"absence_timeout_s"}
"""These do not affect the model, so they are outside the digest and may change when a run resumes."""


def _reject_number(value: Any) -> Any:
    if isinstance(value, int | float):  # pydantic would read it as seconds since 1970
        raise ValueError(f"{value} is not a date. Write it like 2030-12-31")
    return value


class StudyConfig(MethodConfig):
    RENAMED_KEYS = migrations.RENAMED_STUDY_KEYS

    name: Name = "study"
    purpose: Annotated[str, Field(max_length=1000)] = ""
    investigator: Annotated[str, Field(max_length=200)] = ""
    ethics_reference: Annotated[str, Field(max_length=200)] = ""
    end_date: Annotated[date, BeforeValidator(_reject_number), PlainSerializer(date.isoformat)] | None = None
    """The last day, in UTC, on which sites train or score. Sites read these four before they approve."""

    kind: Annotated[Literal["train", "evaluate", "count"], BeforeValidator(fold_case)] = "train"
    """`evaluate` scores `models` without training. `count` only collects the sites' scan counts."""

    models: Annotated[tuple[ModelReference, ...], Field(max_length=MAX_MODELS)] = ()
    """The model that training starts from, or the models to evaluate. Command-line options set it."""

    preset: str = DEFAULT_PRESET
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    positive: ClassName | None = None
    """Score this class against all the others."""

    classes: Annotated[tuple[ClassName, ...], Field(max_length=MAX_CLASSES)] = ()
    """Use only these classes. By default, all that the sites hold."""

    labels: LabelMap = ()
    """Maps the sites' labels to classes, after each site's own mapping."""

    sites: Annotated[tuple[Name, ...], Field(max_length=MAX_SITES)] = ()
    """By default, all that are admitted."""

    evaluation_sites: Annotated[tuple[Name, ...], Field(max_length=MAX_SITES)] = ()
    """The test sites: they score the final model, and do not train it."""

    validation_sites: Annotated[tuple[Name, ...], Field(max_length=MAX_SITES)] = ()
    """These sites select the checkpoint and the threshold. They neither train nor test the model."""

    validation_points: Annotated[int, Field(ge=1, le=MAX_VALIDATION_POINTS)] = 10
    """How many evenly spaced checkpoints the validation sites score, at most."""

    sweep: Sweep = ()

    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The fraction of each training site's patients that is kept for scoring."""

    absence_timeout_s: Annotated[float, Field(ge=0)] = 300
    """How long training waits for an absent site, when every class is present without it."""

    cohort: CohortConfig = CohortConfig()
    preparation: PreprocessingConfig = PreprocessingConfig()
    network: NetworkConfig = NetworkConfig()
    training: TrainingConfig = TrainingConfig()

    @model_validator(mode="after")
    def _check_positive_class(self) -> Self:
        if self.positive and self.classes and self.positive not in self.classes:
            raise ValueError(f"positive is '{self.positive}', which classes does not list. Add it there")
        return self

    @model_validator(mode="after")
    def _check_adasin_form(self) -> Self:
        expected = "features" if self.network.kind == "opacity" else "gan"
        if self.method == "adasin" and self.adasin.form != expected:
            raise ValueError(
                f"adasin.form is '{self.adasin.form}', and network.kind '{self.network.kind}' needs "
                f"'{expected}'. Change one of them"
            )
        if self.method == "adasin" and self.network.windows_hu != WINDOWS_HU:
            raise ValueError(
                f"network.windows_hu is {self.network.windows_hu}, and method adasin generates only the "
                "default windows. Remove it, or use another method"
            )
        return self

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if shared := sorted({*self.validation_sites} & {*self.evaluation_sites}):
            raise ValueError(f"validation_sites and evaluation_sites both list {', '.join(shared)}. Keep one")
        if self.kind == "evaluate" and not self.models:
            raise ValueError("kind is 'evaluate', but no model is given. Use `crossmix coordinator evaluate`")
        if self.kind == "evaluate" and (self.validation_sites or self.sweep):
            raise ValueError("an evaluation selects nothing. Remove validation_sites and [sweep]")
        for axis in self.sweep:
            if (value := self.flatten_settings().get(axis.key)) not in axis.values:
                raise ValueError(f"{axis.key} is {value!r}, which [sweep] does not list. Add it there")
        return self

    @classmethod
    def from_preset(
        cls, config: Path | None = None, *, defaults: Mapping[Any, Any] | None = None, **options: Any
    ) -> Self:
        """Return a preset, overridden by `defaults`, the file `config`, and the `options` not None.

        A swept setting takes its first value.
        """
        values = _merge_settings(
            _merge_settings(defaults or {}, read_toml(config) if config else {}), options
        )
        sweep = SweepTable.validate_input({"sweep": values.get("sweep", ())}, config or "The study").sweep
        values = _merge_settings(values, nest_keys(list_combinations(sweep)[0]))
        preset = values["preset"] = fold_case(values.get("preset", DEFAULT_PRESET))
        if preset not in tuple(PRESETS):
            raise CrossmixError(f"There is no preset '{preset}'. Use one of: {', '.join(PRESETS)}.")
        return cls.validate_input(
            _merge_settings(select_preset(preset, values), values), config or "The study"
        )

    def replace_settings(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy. `changes` may have dotted keys, or whole tables."""
        settings = flatten_keys(self.model_dump(mode="json")) | flatten_keys(changes)
        return self.validate_input(nest_keys(settings), "The study")

    def list_runs(self) -> list[Self]:
        """Return the settings of each run: one for each combination of the sweep."""
        return [self.replace_settings(combination) for combination in list_combinations(self.sweep)]

    def list_plugins(self) -> list[tuple[str, str]]:
        """Return the entry point group and name of each plug-in that a run or one of `models` needs."""
        runs = self.list_runs()
        kinds = {run.network.kind for run in runs} | {m.network.kind for m in self.models if m.tables}
        values = [(NETWORK_GROUP, kind) for kind in kinds] + [(METHOD_GROUP, run.method) for run in runs]
        return sorted({(group, name) for group, value in values if (name := get_plugin_name(value))})

    @property
    def non_training_sites(self) -> tuple[str, ...]:
        return *self.evaluation_sites, *self.validation_sites

    def is_training_site(self, site: str) -> bool:
        """Whether the study asks `site` to train. The site's policy can still forbid it."""
        return self.kind != "evaluate" and site not in self.non_training_sites

    @property
    def lineage(self) -> Lineage:
        """The sites that trained or tuned any of `models`."""
        return tuple(site for model in self.models for site in model.lineage)

    @property
    def validation_rounds(self) -> tuple[int, ...]:
        """The rounds whose checkpoints the validation sites score. The last round is one of them."""
        if not self.validation_sites:
            return ()
        rounds, interval = self.training.rounds, self.training.checkpoint_rounds
        step = interval * math.ceil(rounds / self.validation_points / interval)
        return *range(step, rounds, step), rounds

    def count_scored_models(self, site: str) -> int:
        """Return how many different models or checkpoints one run asks `site` to score."""
        if site in self.validation_sites:
            return len(self.validation_rounds)
        return len(self.models) if self.kind == "evaluate" else 1

    def flatten_settings(self) -> dict[str, Any]:
        """Return the settings that determine the model, by dotted key."""
        return flatten_keys(self.model_dump(mode="json", exclude=OPERATIONAL_SETTINGS))

    @property
    def digest(self) -> bytes:
        """SHA-256 of the settings. Approvals and batch seeds depend on it, so no release changes it."""
        settings = migrations.to_digest_settings(self.flatten_settings(), self.method_spec.tables)
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).digest()

    def compute_fingerprint(self, participants: Mapping[str, bytes]) -> str:
        """Return what a site approves: the sites' keys, and the settings with any seed or swept value."""
        sites = json.dumps({name: key.hex() for name, key in participants.items()}, sort_keys=True)
        first_run = self.replace_settings(list_combinations(self.sweep)[0]) if self.sweep else self
        return keys.compute_fingerprint(first_run.model_copy(update={"seed": 0}).digest + sites.encode())


def _merge_settings(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            if isinstance(table := base.get(key, {}), Mapping):  # else validation reports it
                merged[key] = {**table, **{k: v for k, v in value.items() if v is not None}}
        elif value is not None:
            merged[key] = value
    return merged
