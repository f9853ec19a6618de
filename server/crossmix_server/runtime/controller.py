"""A run from start to end, as a Flower ServerApp."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from crossmix_common.config.reuse import find_lineage_sites
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import Device
from crossmix_common.core.errors import CrossmixError, RunStoppedError
from crossmix_common.core.files import write_atomically
from crossmix_common.evaluation.html import render_page, write_report
from crossmix_common.evaluation.report import PAGE_FILE, Report
from crossmix_common.models.artifact import Model
from crossmix_common.models.metadata import read_metadata
from crossmix_common.models.reuse import InputModel
from crossmix_common.monitoring.status import REMOVED_NOTE, SiteStatus
from crossmix_common.protocol.messages import Array
from crossmix_common.protocol.messages.delivery import FinalModel
from crossmix_common.protocol.messages.setup import RegisterRequest
from crossmix_server.federation.delivery import deliver_results
from crossmix_server.federation.feasibility import COUNTS_FILE, collect_counts
from crossmix_server.federation.participants import ParticipantRegistry
from crossmix_server.federation.quorum import QuorumManager, wait_for_participants
from crossmix_server.runtime.workflows import EvaluationWorkflow, TrainingWorkflow
from crossmix_server.state.participation import Participation
from crossmix_server.state.recorder import StatusCallback, StatusRecorder
from crossmix_server.state.run_store import RunManifest, RunStore
from crossmix_server.transport.dispatcher import Dispatcher

QUEUE_POLL_INTERVAL_S = 0.5


class RunController:
    """Runs one study, and delivers its results. A finished run is only delivered again.

    Args:
        participants: Public key by site name. A run that has started keeps the participants that it pinned.
        store: Must stay locked by `RunStore.lock_for_study` until the run ends.
        callbacks: Called with the status whenever it is published.
        models: The weights of `study.models`.
    """

    def __init__(
        self,
        study: StudyConfig,
        participants: Mapping[str, bytes],
        store: RunStore,
        callbacks: Sequence[StatusCallback] = (),
        models: Sequence[InputModel] = (),
    ) -> None:
        if tuple(model.reference for model in models) != study.models:
            raise CrossmixError("A study.toml cannot set models. Give them with --init, or to `evaluate`.")
        self._models = models
        self._study, self.store = study, store
        self._participation = store.read_participation(participants) or Participation(
            keys=dict(participants), lineage_sites=tuple(find_lineage_sites(study.lineage, participants))
        )
        participants = self._participation.keys
        self._manifest = manifest = store.read_manifest()
        self.status = status = store.create_status(study)
        self._recorder = StatusRecorder(status, store, callbacks)
        self._registration = RegisterRequest(
            run=manifest.run if manifest else status.run, study=study, participants=participants
        )
        if store.is_finished:
            status.state, status.note = "finished", ""
        elif manifest:
            self._recorder.record_event("Resumed")
        status.fingerprint, status.round_s = study.compute_fingerprint(participants), None
        status.sites = {site: SiteStatus() for site in participants} | status.sites
        for name, site in status.sites.items():
            site.state, site.asked_at = "absent", None
            site.note = "has not connected" if name in participants else REMOVED_NOTE

    @property
    def app(self) -> ServerApp:
        app = ServerApp()

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            self.run_training(Dispatcher(grid))

        return app

    def wait_in_queue(self, count_runs_ahead: Callable[[], int]) -> None:
        """Return when no run is ahead of this one. Meanwhile the run is `waiting`, and can be stopped."""
        with self._record_errors():
            while run_count := count_runs_ahead():
                self._set_waiting(f"Queued behind {run_count} other run{'s' * (run_count > 1)}.")
                self._recorder.publish_if_due()
                time.sleep(QUEUE_POLL_INTERVAL_S)
            self._set_waiting("")
            self._recorder.publish_status()

    def _set_waiting(self, note: str) -> None:
        if not self.store.is_finished:
            self._recorder.set_run_state("waiting", note)

    def run_training(self, dispatcher: Dispatcher) -> None:
        """Run to the end, and record in the status how the run ended."""
        registry = ParticipantRegistry(dispatcher, self._registration, self._recorder)
        with self._record_errors():
            if self._study.kind == "count":
                counts = collect_counts(registry, self._recorder)
                write_atomically(self.store.path / COUNTS_FILE, counts.model_dump_json(indent=2).encode())
            else:
                self._finish_run(registry)
        self._recorder.set_run_state("finished")
        self._recorder.publish_status()

    def _finish_run(self, registry: ParticipantRegistry) -> None:
        # Sites have had no time to connect to a run that is only delivered again.
        timeout_s = self._study.absence_timeout_s if self.store.is_finished else 0
        report = self.store.read_report() or self._produce_report(registry)
        if self.status.verdict is None:
            self._recorder.record_report(report)
        with suppress(RunStoppedError):  # it only ends the delivery
            self._deliver_results(registry, report, timeout_s)

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with suppress(OSError):  # a full disk must not hide the first error
                if self.store.is_finished:
                    self._recorder.set_run_state("finished")
                else:
                    is_stopped = isinstance(error, RunStoppedError | KeyboardInterrupt)
                    self._recorder.set_run_state("stopped" if is_stopped else "failed", str(error))
            raise

    def _produce_report(self, registry: ParticipantRegistry) -> Report:
        study, store, recorder = self._study, self.store, self._recorder
        if self._manifest:
            classes = self._manifest.classes
        else:
            model_classes = self._models[0].classes if study.kind == "evaluate" else None
            classes = wait_for_participants(registry, recorder, study, model_classes)
        manifest = RunManifest(run=self._registration.run, study=study, classes=classes)
        quorum = QuorumManager(registry, recorder, store, manifest, self._participation)
        workflow = EvaluationWorkflow if study.kind == "evaluate" else TrainingWorkflow
        report = workflow(study, self._models, store, registry, quorum, recorder).produce_report()
        write_report(store.path, report)
        return report

    def _deliver_results(self, registry: ParticipantRegistry, report: Report, timeout_s: float) -> None:
        store = self.store
        if not (store.path / PAGE_FILE).exists():  # the process died between the report's two files
            write_atomically(store.path / PAGE_FILE, render_page(report).encode())
        results = FinalModel(report=report.model_dump_json().encode())
        if self._study.kind == "train":
            weights = Array.from_values(
                Model.load(store.model, Device.select_device("cpu")).flatten_weights()
            )
            results = FinalModel(weights=weights, metadata=read_metadata(store.model), report=results.report)
        deliver_results(registry, self._recorder, results, timeout_s)
