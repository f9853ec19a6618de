"""Choosing a run's participants, and checking them against the models that it reuses."""

from collections.abc import Mapping

from crossmix_common.config.reuse import find_lineage_sites
from crossmix_common.config.study import MAX_SITES, StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_server.state.run_store import RunStore


def select_participants(
    study: StudyConfig, admitted_keys: Mapping[str, bytes], store: RunStore | None = None
) -> dict[str, bytes]:
    """Return the public keys of the study's sites, by name.

    Args:
        admitted_keys: The public key of every available site, by name.
        store: If its run has started, the participants that it pinned are returned.
    """
    if store and (pinned := store.read_participation(admitted_keys)):
        return pinned.keys
    named_sites = {*study.sites, *(site for run in study.list_runs() for site in run.non_training_sites)}
    if unknown := sorted(named_sites - admitted_keys.keys()):
        raise CrossmixError(
            f"The study names unknown sites: {', '.join(unknown)}. Correct the names, or add the sites. "
            f"Available sites: {', '.join(admitted_keys) or 'none'}."
        )
    names = named_sites if study.sites else set(admitted_keys)
    if study.kind == "evaluate":
        lineage_sites = set(find_lineage_sites(study.lineage, admitted_keys))
        if names and names <= lineage_sites:
            raise CrossmixError(
                f"Every site of the evaluation ({', '.join(sorted(names))}) trained or tuned one of its "
                "models. External validation needs another site: add one, or name it with --site."
            )
        names -= lineage_sites - named_sites
    if not 1 <= len(names) <= MAX_SITES:
        raise CrossmixError(
            f"A study needs 1 to {MAX_SITES} sites, and has {len(names)}. Admit or list its sites."
        )
    participants = {name: admitted_keys[name] for name in sorted(names)}
    tuning_sites = {site: participants[site] for run in study.list_runs() for site in run.validation_sites}
    training_lineage = tuple(site for site in study.lineage if site.holdout < 1)
    if trainers := find_lineage_sites(training_lineage, tuning_sites):
        raise CrossmixError(
            f"{', '.join(trainers)} trained the --init model, and so cannot be in validation_sites. "
            "Name another site."
        )
    return participants
