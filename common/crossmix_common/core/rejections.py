"""Why a site excludes a scan. Counts by reason may go to the coordinator; names and messages never do."""

from enum import StrEnum


class RejectionReason(StrEnum):
    UNREADABLE = "unreadable"
    NOT_CT = "not_ct"
    NOT_HU = "not_hu"
    GAP = "gap"
    GEOMETRY = "geometry"
    TOO_LARGE = "too_large"
    NO_LUNGS = "no_lungs"
    TRUNCATED = "truncated"
    INVALID_MASK = "invalid_mask"
    NO_LABEL = "no_label"
    CONFLICTING_LABELS = "conflicting_labels"
    UNSUITABLE = "unsuitable"
    """Unlike a model's training scans. Only `predict` gives this reason."""
    INCLUSION_RULE = "inclusion_rule"
