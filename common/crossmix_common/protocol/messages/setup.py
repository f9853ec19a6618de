"""The messages that bring a site into a run: identity, registration, setup and delivery of peer data."""

from enum import StrEnum
from typing import Annotated, ClassVar, Self

from pydantic import Field

from crossmix_common.config.classes import Classes
from crossmix_common.config.methods import Exchange
from crossmix_common.config.study import MAX_CLASSES, MAX_SITES, ParticipantKeys, StudyConfig
from crossmix_common.core import keys
from crossmix_common.core.rejections import RejectionReason
from crossmix_common.core.schema import FrozenModel, Name
from crossmix_common.models.profile import DataProfile
from crossmix_common.protocol.messages import (
    MAX_LARGE_MESSAGE_BYTES,
    Array,
    Count,
    InvalidMessageError,
    Message,
    NonNegative,
    decode,
)

Digest = Annotated[bytes, Field(min_length=32, max_length=32)]
RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
ByClass = Annotated[dict[Name, Annotated[Count, Field(ge=1)]], Field(max_length=MAX_CLASSES)]


class IdentityRequest(Message):
    KIND = "Hello"
    nonce: Digest


class IdentityResponse(Message):
    KIND = "Identity"
    site: Name
    key: bytes
    signature: bytes


class RegisterRequest(Message):
    KIND = "Invite"
    run: RunId
    study: StudyConfig
    participants: ParticipantKeys

    @property
    def fingerprint(self) -> str:
        return self.study.compute_fingerprint(self.participants)


class DpSgdTerms(FrozenModel):
    """The settings of a site's DP-SGD that its peers need in order to share the noise."""

    noise_multiplier: Annotated[float, Field(gt=0)]
    clip: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    colluding_peers: Count


class SiteManifest(Message):
    """What a site tells the coordinator and its peers about itself."""

    KIND = "Card"
    run: RunId
    study: Digest
    site: Name
    exchange_key: Digest
    """X25519, new for each registration, so that no mask is used twice."""

    training: ByClass
    """Scans to train on. Empty at a site that only evaluates."""

    training_patients: ByClass = Field(default_factory=dict)
    """A patient with several labels counts under one of them."""

    held_out: ByClass
    patients: Count
    refused: dict[RejectionReason, Count]
    data: Digest
    """A keyed hash of the scans and labels, which reveals only whether they have changed."""

    min_sites: Annotated[int, Field(ge=1, le=MAX_SITES)]
    min_sum_patients: Count = 1
    """Like `min_sites`, from the site's policy, so that the coordinator can refuse before training."""

    dp_sgd: DpSgdTerms | None = None

    profile: DataProfile | None = None
    """Of the training scans. None if the site has too few patients, or its policy forbids it."""


class SignedManifest(Message):
    KIND = "SignedCard"
    manifest: bytes
    signature: bytes

    @classmethod
    def from_manifest(cls, manifest: SiteManifest, identity: keys.PrivateKey) -> Self:
        body = manifest.encode()
        return cls(manifest=body, signature=keys.sign(identity, "card", body))

    def verify_manifest(self, register_request: RegisterRequest) -> SiteManifest:
        manifest = decode(self.manifest, SiteManifest)
        if not keys.verify(
            register_request.participants.get(manifest.site, b""), "card", self.manifest, self.signature
        ):
            raise InvalidMessageError("a manifest that no participant signed")
        if (manifest.run, manifest.study) != (register_request.run, register_request.study.digest):
            raise InvalidMessageError("a manifest from another run")
        return manifest


class SetupRequest(Message):
    """The stage and its participants. It is sent again whenever either changes."""

    KIND = "Brief"
    MAX_BYTES: ClassVar[int] = MAX_LARGE_MESSAGE_BYTES

    manifests: Annotated[tuple[SignedManifest, ...], Field(max_length=MAX_SITES)]
    classes: Classes
    stage: Name
    frozen_weights: dict[Name, Array] = Field(default_factory=dict)
    """The weights of the stages already trained."""


class Disclosure(FrozenModel):
    """The contents of an encrypted payload, for the site's policy, its audit log and the report."""

    kind: Exchange
    patients: Count
    """The minimum number of patients that any value aggregates."""

    voxels: Count = 0
    """The number of voxels in each image."""

    epsilon: NonNegative | None = None
    """The site's privacy loss over all its releases so far. None without privacy noise."""


class PeerPayload(Message):
    """What one site shares with its peers. The coordinator sees only its ciphertext."""

    KIND = "Parcel"
    MAX_BYTES: ClassVar[int] = 64 << 20

    arrays: dict[Name, Array] = Field(default_factory=dict)


class PeerDataUpload(Message):
    KIND = "Offer"
    MAX_BYTES: ClassVar[int] = MAX_LARGE_MESSAGE_BYTES

    contents: Annotated[tuple[Disclosure, ...], Field(max_length=16)] = ()
    ciphertexts: dict[Name, bytes] = Field(default_factory=dict)
    """By receiver."""


class PeerDataDelivery(Message):
    KIND = "Deliver"
    MAX_BYTES: ClassVar[int] = MAX_LARGE_MESSAGE_BYTES

    ciphertexts: dict[Name, bytes]
    """By sender."""


class Ack(Message):
    KIND = "Ready"


class RejectionCode(StrEnum):
    NOT_APPROVED = "not_approved"
    POLICY = "policy"
    NO_DATA = "no_data"
    BUDGET = "budget"
    RESTARTED = "restarted"
    BAD_MESSAGE = "bad_message"
    DIVERGED = "diverged"
    FAILED = "failed"
    TOO_FEW_PATIENTS = "too_few_patients"
    TOO_LARGE = "too_large"
    STUDY_REJECTED = "study_rejected"
    STUDY_ENDED = "study_ended"
    APPROVAL_EXHAUSTED = "approval_exhausted"
    FINISHED = "finished"
    RESTORED = "restored"
    UNKNOWN_DATASET = "unknown_dataset"
    EMPTY_COHORT = "empty_cohort"
    PLUGIN = "plugin"

    @property
    def is_final(self) -> bool:
        """Whether the site would give the same answer until the study, its data or its policy changes."""
        return self in {
            RejectionCode.NO_DATA,
            RejectionCode.UNKNOWN_DATASET,
            RejectionCode.EMPTY_COHORT,
            RejectionCode.BUDGET,
            RejectionCode.TOO_FEW_PATIENTS,
            RejectionCode.TOO_LARGE,
            RejectionCode.STUDY_REJECTED,
            RejectionCode.STUDY_ENDED,
            RejectionCode.FINISHED,
            RejectionCode.PLUGIN,
        }

    @property
    def awaits_operator(self) -> bool:
        """Whether the site joins as soon as its operator has run a command."""
        return self in {RejectionCode.NOT_APPROVED, RejectionCode.APPROVAL_EXHAUSTED, RejectionCode.RESTORED}

    @property
    def explanation(self) -> str:
        return {
            "not_approved": "has not approved this study and its sites. It must run `crossmix site approve`",
            "policy": "has a policy that forbids what was asked. Its log names the setting",
            "no_data": "has no usable scan of the study's classes. It should run `crossmix site check`",
            "unknown_dataset": "does not serve the study's cohort.dataset. "
            "Set that to a name in the site's datasets.toml, or have the site add it",
            "empty_cohort": "has no scan that meets the study's inclusion rules. Its log gives the counts. "
            "Widen [cohort], have the site add the missing columns to its label table, or leave it out",
            "budget": "has spent its privacy budget. It can raise it in its policy, or leave the study",
            "restarted": "restarted, or changed its data",
            "bad_message": "refused a message as malformed, replayed or of another version. Compare versions",
            "diverged": "computed an update that is not finite or too large to sum. Lower the study's rates",
            "failed": "met an error. Its log says which",
            "too_few_patients": "has fewer training patients than min_training_patients in its policy. "
            "Add patients there, list it in evaluation_sites, or leave it out",
            "too_large": "lacks the memory or disk for this study. Its log gives the estimate. "
            "Lower preparation.shape, training.batch_size or the network's size",
            "study_rejected": "has rejected this study. Change the study, or leave the site out",
            "study_ended": "refuses the study, whose end_date has passed. Start a study with a later one",
            "approval_exhausted": "has an approval that has expired or is used up. "
            "It must run `crossmix site approve` again",
            "finished": "has already received this run's final model. Start a new run with another --out",
            "restored": "was restored from a backup. It must run `crossmix site confirm-restore`",
            "plugin": "lacks a plug-in that the study names. It must install the package, "
            "and list the name under plugins in its policy",
        }[self.value]


class Rejection(Message):
    """A site's refusal of a request. It carries no free text."""

    KIND = "Declined"
    code: RejectionCode
