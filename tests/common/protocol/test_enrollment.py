import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from crossmix.main import cli
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_server.state.directory import CoordinatorStateDirectory

REQUEST = Path("site/north.request.toml")


def run_crossmix(line, response="y\n"):
    role = line.split()[0]
    home = [] if "--home" in line else ["--home", role]
    return CliRunner().invoke(cli, line.split() + home, input=response, catch_exceptions=False).output


def find_fingerprints(output):
    return re.findall(r"(?:[0-9a-f]{4}-){7}[0-9a-f]{4}", output)


@pytest.fixture
def coordinator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_crossmix("coordinator init 127.0.0.1")
    run_crossmix("coordinator invite north")
    return CoordinatorStateDirectory(Path("coordinator"))


def test_both_sides_see_the_same_fingerprints_and_no_secret_travels(coordinator):
    [theirs] = find_fingerprints(run_crossmix("coordinator invite north"))
    [ours] = find_fingerprints(
        run_crossmix(f"site join north.invitation.toml --fingerprint {theirs.upper()}", "")
    )
    assert set(find_fingerprints(run_crossmix(f"coordinator admit {REQUEST}"))) == {ours}
    site = SiteStateDirectory(Path("site"))
    assert coordinator.read_admitted_keys() == {"north": keys.encode_public_key(site.identity)}
    assert "PRIVATE" not in REQUEST.read_text() + Path("north.invitation.toml").read_text()
    for secret in (site.key_file, coordinator.authority_key_file, coordinator.server_file):
        assert secret.stat().st_mode & 0o077 == 0
    run_crossmix("coordinator revoke north")
    assert coordinator.read_admitted_keys() == {}


@pytest.mark.parametrize(("option", "response"), [("", "n\n"), ("", ""), ("--fingerprint 1234", "y\n")])
def test_an_unconfirmed_fingerprint_changes_nothing(coordinator, option, response):
    with pytest.raises(CrossmixError, match="Nothing was changed"):
        run_crossmix(f"site join north.invitation.toml {option}", response)
    assert not Path("site").exists()
    run_crossmix("site join north.invitation.toml")
    with pytest.raises(CrossmixError, match="Nothing was changed"):
        run_crossmix(f"coordinator admit {REQUEST} {option}", response)
    assert coordinator.read_admitted_keys() == {}


def test_a_new_address_keeps_every_credential(coordinator):
    before = find_fingerprints(run_crossmix("site join north.invitation.toml"))
    run_crossmix(f"coordinator admit {REQUEST}")
    run_crossmix("coordinator init ::1 --port 9443")
    run_crossmix("coordinator invite north")
    assert find_fingerprints(run_crossmix("site join north.invitation.toml")) == before
    assert SiteStateDirectory(Path("site")).invitation.url == "https://[::1]:9443"
    assert list(coordinator.read_admitted_keys()) == ["north"]
    assert "listen [::1]:9443 ssl;" in (coordinator.gateway / "nginx.conf").read_text()


def test_a_changed_request_is_refused(coordinator):
    run_crossmix("site join north.invitation.toml")
    REQUEST.write_text(REQUEST.read_text().replace('"north"', '"south"'))
    with pytest.raises(CrossmixError, match="modified in transit"):
        run_crossmix(f"coordinator admit {REQUEST}")


def test_a_second_key_cannot_take_a_name(coordinator):
    run_crossmix("site join north.invitation.toml")
    run_crossmix(f"coordinator admit {REQUEST}")
    run_crossmix("site join north.invitation.toml --home other")
    with pytest.raises(CrossmixError, match="already admitted"):
        run_crossmix("coordinator admit other/north.request.toml")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("coordinator init https://127.0.0.1:8443", "no scheme, port or path"),
        ("coordinator init 127.0.0.1;daemon", "DNS name or an IP address"),
        ("coordinator invite ../north", "needs correcting"),
        ("coordinator invite north --out coordinator/authority.key", "holds something else"),
        ("coordinator invite north --home nowhere", "coordinator init"),
        ("coordinator serve --home nowhere", "coordinator init"),
        ("coordinator admit north.invitation.toml", "not a crossmix join request"),
        ("coordinator revoke south", "not admitted"),
    ],
)
def test_bad_input_is_explained(coordinator, line, cause):
    with pytest.raises(CrossmixError, match=cause):
        run_crossmix(line)
