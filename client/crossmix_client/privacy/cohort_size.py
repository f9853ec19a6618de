"""Planning the masked sums of cohorts that are too small to release alone. Every site computes one plan."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from crossmix_common.protocol.messages.results import CohortCounts, ScoreGroup, SumOffer, SumRecord
from crossmix_common.protocol.messages.setup import SiteManifest

Offers = Mapping[str, SumOffer]
"""For one group, by site."""


@dataclass(frozen=True)
class PlannedSum:
    sites: tuple[str, ...]
    record: SumRecord


def plan_sums(
    cohort_counts: Mapping[str, CohortCounts], manifests: Mapping[str, SiteManifest]
) -> dict[ScoreGroup, PlannedSum]:
    """Return a sum for each group that has one.

    A sum meets `min_patients` and `min_sites` of each of its sites. Compared with each earlier sum of the
    offered patients, it is identical or differs in `min_patients` patients.

    Args:
        cohort_counts: By site.
        manifests: By site.
    """
    offers_by_group: dict[ScoreGroup, dict[str, SumOffer]] = defaultdict(dict)
    for site, counts in sorted(cohort_counts.items()):
        for offer in counts.offers:
            offers_by_group[offer.group][site] = offer
    sums = {}
    for group, offers in offers_by_group.items():
        for candidate in _iter_candidates(offers):
            if not (members := _drop_unmet_sites(candidate, cohort_counts, manifests)):
                continue
            record = SumRecord(
                digest=hashlib.sha256(
                    "".join(sorted(o.digest for o in members.values())).encode()
                ).hexdigest(),
                patients=_sum_patients(members),
                min_patients=max(cohort_counts[site].min_patients for site in members),
            )
            if _is_safe(record, members):
                sums[group] = PlannedSum(tuple(members), record)
                break
    return sums


def _sum_patients(offers: Offers) -> int:
    return sum(offer.patients for offer in offers.values())


def _iter_candidates(offers: Offers) -> Iterator[Offers]:
    """Yield, in order of preference: all offers, those of each earlier sum, and ever fewer offers."""
    yield offers
    earlier_sums = dict.fromkeys(record for offer in offers.values() for record in offer.earlier_sums)
    for record in sorted(earlier_sums, key=lambda record: -record.patients):
        yield {site: offer for site, offer in offers.items() if record in offer.earlier_sums}
    sites = sorted(offers, key=lambda site: (bool(offers[site].earlier_sums), -offers[site].patients))
    for site_count in range(len(sites) - 1, 0, -1):
        yield {site: offers[site] for site in sites[:site_count]}


def _drop_unmet_sites(
    offers: Offers, cohort_counts: Mapping[str, CohortCounts], manifests: Mapping[str, SiteManifest]
) -> Offers:
    """Remove sites until the remaining offers meet the policy of every remaining site."""
    while True:
        patient_count = _sum_patients(offers)
        remaining = {
            site: offer
            for site, offer in offers.items()
            if patient_count >= cohort_counts[site].min_patients and len(offers) >= manifests[site].min_sites
        }
        if len(remaining) == len(offers):
            return remaining
        offers = remaining


def _is_safe(record: SumRecord, members: Offers) -> bool:
    shared_patients = Counter[SumRecord]()
    for offer in members.values():
        shared_patients.update(dict.fromkeys(offer.earlier_sums, offer.patients))
    return all(
        earlier.digest == record.digest
        or earlier.patients + record.patients - 2 * shared >= max(earlier.min_patients, record.min_patients)
        for earlier, shared in shared_patients.items()
    )
