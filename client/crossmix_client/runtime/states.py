"""The states of a site in a run. Each setup message advances it by one."""

from dataclasses import dataclass

from crossmix_client.runtime.session import RunSession
from crossmix_client.runtime.stage_session import StageSession
from crossmix_client.training.trainer import Trainer


@dataclass(frozen=True)
class Idle:
    """In no run."""


@dataclass(frozen=True)
class Joined:
    """Registered in an approved run, with its scans prepared."""

    session: RunSession


@dataclass(frozen=True)
class Configured(Joined):
    """The stage and the peers are verified. A site that only evaluates stays here."""

    stage: StageSession


@dataclass(frozen=True)
class Training(Configured):
    trainer: Trainer


HandlerState = Idle | Joined
