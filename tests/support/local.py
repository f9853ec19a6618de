"""Real sites under their real policies, in this process, with a tap on the wire."""

import hashlib

from flwr.app import Context, RecordDict

from crossmix_client.privacy.erasure import confirm_restore
from crossmix_client.privacy.minimums import NO_MINIMUMS
from crossmix_client.privacy.policy import add_approval, edit_policy
from crossmix_client.runtime.handler import REQUESTS, SiteHandler
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.state.secret import Secret
from crossmix_client.transport.app import build_client_app
from crossmix_common.core import keys
from crossmix_common.protocol.messages import decode
from crossmix_lab.simulation.grid import LocalGrid
from crossmix_server.runtime.controller import RunController
from crossmix_server.state.run_store import RunStore

CONTEXT = Context(0, 0, {}, RecordDict(), {})


def fix_secret(home):
    Secret(home.path, hashlib.sha256(f"simulated site {home.name}".encode()).digest())


class LocalFederation:
    def __init__(self, directory, data, *, allow_small_sums=True, **policy):
        """`allow_small_sums` lifts the minimum numbers of patients, which `tiny_study` does not meet."""
        self.directory, self.data = directory, data
        self.homes = {
            p.name: SiteStateDirectory.create_or_open(directory / "homes" / p.name, p.name)
            for p in sorted(data.iterdir())
        }
        self.participants = {name: keys.encode_public_key(home.identity) for name, home in self.homes.items()}
        self.wire = []
        self.sites = {}
        for name, home in self.homes.items():
            fix_secret(home)
            confirm_restore(home.path)  # tests copy state directories
            edit_policy(home.path, **(NO_MINIMUMS if allow_small_sums else {}) | policy)
            self.restart_site(name)

    def restart_site(self, name):
        self.sites[name] = SiteHandler(self.homes[name], self.data / name)

    def approve_study(self, study):
        for home in self.homes.values():
            add_approval(
                home.path,
                study.compute_fingerprint(self.participants),
                map(keys.compute_fingerprint, self.participants.values()),
            )

    def run_study(self, study, intercept=None, callback=lambda record: None, run_name="run"):
        """`tap(site, request, answer)` stands on the wire, and calls `answer()` for the real reply."""

        def build_app(name):
            def handle_request(body, _context):
                request = decode(body, *REQUESTS)

                def call_site():
                    return self.sites[name].handle_request(body, CONTEXT)

                reply = intercept(name, request, call_site) if intercept else call_site()
                self.wire.append((name, request, reply))
                return reply

            return build_client_app(handle_request)

        directory = RunStore(self.directory / run_name)
        with directory.lock_for_study(study) as study:
            self.approve_study(study)
            run = RunController(study, self.participants, directory, [callback])
            LocalGrid([build_app(name) for name in self.homes]).run_app(run.app)
        return run.status

    def read_weights(self, run_name="run"):
        return (self.directory / run_name / "model" / "weights.safetensors").read_bytes()
