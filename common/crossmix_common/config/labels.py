"""Mapping the sites' labels to classes, and refusing labels that would silently form the wrong class."""

import difflib
import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.schema import Name

LABEL_MAP_FILE = "label-map.toml"
"""A site's own mapping, in its data directory."""

STUDY_MAP_LOCATION = f"the study's config, or {LABEL_MAP_FILE} in the site's data directory"

MAX_MAPPED_LABELS = 1000
MAX_LISTED_LABELS = 10
MIN_TYPO_LENGTH = 5
"""Shorter words that differ in one letter, such as `luad` and `lusc`, are usually distinct."""

_FILLER_WORDS = {"case", "confirmed", "ct", "patient", "pos", "positive", "scan"}
_SYNONYMS = {"no": "non", "not": "non", "neg": "negative"}
_COVID_NAMES = re.compile(r"sars[\W_]*cov[\W_]*2|(2019[\W_]*)?ncov\b|coronavirus|covid[\W_]*(20)?19")


def normalize_name(name: str) -> str:
    """Fold the case, spacing and Unicode form of a class name or an identifier."""
    return " ".join(unicodedata.normalize("NFKC", name).lower().split())


def _convert_table(table: Any) -> Any:
    if not isinstance(table, Mapping):
        return table
    for label, target in table.items():
        if not isinstance(target, str):
            raise ValueError(f'{label} = {target!r} must have the form "label" = "class", with the quotes')
    return sorted({(normalize_name(label), normalize_name(target)) for label, target in table.items()})


def _check_pairs(pairs: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    targets = dict(pairs)
    for label, target in pairs:
        if targets[label] != target:
            raise ValueError(f"'{label}' is mapped to both '{target}' and '{targets[label]}'. Remove one")
        if targets.get(target, target) != target:
            raise ValueError(
                f"'{label}' is mapped to '{target}', which is itself mapped. Give the final class"
            )
    return pairs


LabelMap = Annotated[
    tuple[tuple[Name, Name | Literal[""]], ...],
    Field(max_length=MAX_MAPPED_LABELS),
    BeforeValidator(_convert_table),
    AfterValidator(_check_pairs),
]
"""Pairs of a label and its class, written as a TOML table. An empty class excludes the label's scans."""


def _split_words(label: str) -> list[str]:
    """Return the label's words and numbers, without accents, plurals and filler words."""
    text = "".join(c for c in unicodedata.normalize("NFKD", label.lower()) if not unicodedata.combining(c))
    text = re.sub(r"[-−](?=\)|$)", " negative", _COVID_NAMES.sub("covid", text))
    text = re.sub(r"(?<!\+)\+(?=\)?$)", " positive", text)
    words = re.findall(r"(?:^-)?\d+(?:[.,]\d+)?|[^\W\d_]+|[<>≤≥+]", text)
    words = [_SYNONYMS.get(word, re.sub(r"(?<=\w{4})s$", "", word)) for word in words]
    return [word for word in words if word not in _FILLER_WORDS] or words


def _is_typo(first: str, second: str) -> bool:
    """Whether two words differ by two swapped letters, or by one letter inside the word.

    The first two letters and the last one carry meaning: `atypical`, `macronodule`, `groupb`.
    """
    if min(len(first), len(second)) < MIN_TYPO_LENGTH or not (first + second).isalpha():
        return False
    if any(first[:i] + first[i + 1] + first[i] + first[i + 2 :] == second for i in range(len(first) - 1)):
        return True
    match_count = sum(
        block.size for block in difflib.SequenceMatcher(a=first, b=second).get_matching_blocks()
    )
    return (first[:2], first[-1]) == (second[:2], second[-1]) and match_count >= max(
        len(first), len(second)
    ) - 1


def are_spellings(first: str, second: str) -> bool:
    """Whether two labels probably name one class: `covid` and `covid-19`, but not `grade1` and `grade2`."""
    first_words, second_words = _split_words(first), _split_words(second)
    first_numbers, second_numbers = (
        [w for w in words if w[-1].isdigit()] for words in (first_words, second_words)
    )
    if not first_words or not second_words or first_numbers != second_numbers:
        return first == second
    return "".join(first_words) == "".join(second_words) or (
        len(first_words) == len(second_words)
        and all(a == b or _is_typo(a, b) for a, b in zip(first_words, second_words, strict=True))
    )


def _format_table(mapping: Mapping[str, str]) -> str:
    rows = (" = ".join(json.dumps(name, ensure_ascii=False) for name in pair) for pair in mapping.items())
    return "\n\n[labels]\n" + "\n".join(itertools.islice(rows, MAX_LISTED_LABELS))


def check_spellings(
    labels_by_site: Mapping[str, Collection[str]], classes: Collection[str], positive: str | None
) -> None:
    """Refuse labels that look like spellings of one class, unless `classes` lists both.

    Args:
        classes: The study's `classes` setting, which may be empty.
        positive: The study's `positive` setting.
    """
    named = {*classes, *filter(None, [positive])}
    labels = sorted(
        named.union(*labels_by_site.values()), key=lambda name: (name not in named, len(name), name)
    )
    mapping: dict[str, str] = {}
    for target, label in itertools.combinations(labels, 2):
        if label not in classes and target not in mapping and are_spellings(target, label):
            mapping.setdefault(label, target)
    if mapping:
        findings = [
            f"'{label}' ({', '.join(site for site, held in labels_by_site.items() if label in held)}) "
            f"looks like a spelling of '{target}'"
            for label, target in mapping.items()
        ]
        raise CrossmixError(
            f"The label {'; '.join(findings)}. If they are distinct classes, list them all in the study's "
            f"`classes`. Otherwise add this to {STUDY_MAP_LOCATION}:{_format_table(mapping)}"
        )


def check_known_labels(source: str, labels: Iterable[str], known: Collection[str], map_location: str) -> None:
    """Refuse labels that a model lacks, since they would be scored as negatives or skipped.

    Args:
        source: The site or directory that has `labels`, for the message.
        known: The model's trained and reported classes.
        map_location: Where the user can add a mapping, for the message.
    """
    mapping = {
        label: next((name for name in known if are_spellings(name, label)), "")
        for label in sorted(set(labels) - set(known))
    }
    if mapping:
        listed = ", ".join(list(mapping)[:MAX_LISTED_LABELS])
        raise CrossmixError(
            f"{source} has labels that the model does not know: {listed}. "
            f'Map each to one of {", ".join(known)}, or to "" to exclude its scans, in {map_location}:'
            f"{_format_table(mapping)}"
        )
