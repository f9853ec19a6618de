"""`crossmix coordinator status`, `runs` and `sites`."""

import dataclasses
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from crossmix.commands.options import DIRECTORY_TO_READ, coordinator_home
from crossmix.display.tables import format_counts, format_table
from crossmix_common.core.errors import CrossmixError
from crossmix_server.state.run_index import list_runs, read_last_run

if TYPE_CHECKING:
    from crossmix_server.state.run_store import RunStore


run_argument = click.argument("run", type=DIRECTORY_TO_READ, required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@run_argument
@json_option
@coordinator_home
def status(run: Path | None, as_json: bool, home: Path) -> None:
    """Show the sites, rounds and time left of RUN, or of the latest run."""
    from crossmix.display.progress import format_status

    store = open_run_store(run, home)
    run_status = store.read_live_status()
    if as_json:
        return click.echo(run_status.model_dump_json(indent=2))
    click.echo(f"Study '{run_status.study}' in {store.path}, fingerprint {run_status.fingerprint}")
    click.echo(format_status(run_status))
    connection_states = {} if store.running else _query_connection_states(home)
    rows = [
        (
            name,
            connection_states.get(name, site.state),
            format_counts(site.training.items()),
            f"{time.time() - site.last_seen:,.0f} s ago" if site.last_seen else "never",
            f"{sum(site.sent_bytes.values()) / 1e6:,.1f} MB",
            site.note,
        )
        for name, site in run_status.sites.items()
    ]
    return click.echo(format_table(("Site", "State", "Scans", "Last seen", "Sent", "Note"), rows))


@click.command()
@click.argument("run_directories", metavar="[RUN]...", type=DIRECTORY_TO_READ, nargs=-1)
@json_option
@coordinator_home
def runs(run_directories: tuple[Path, ...], as_json: bool, home: Path) -> None:
    """Compare each RUN, or every run of this coordinator: state, scores, and the settings that differ."""
    from crossmix.display.runs import format_runs
    from crossmix_server.runtime.summary import summarize_runs
    from crossmix_server.runtime.sweep import find_runs

    directories = [run for directory in run_directories for run in find_runs(directory)]
    summaries = summarize_runs(directories or [path for path in list_runs(home) if path.is_dir()])
    if as_json:
        return click.echo(json.dumps([summary.model_dump(mode="json") for summary in summaries], indent=2))
    if not summaries:
        return click.echo(f"No run has started from {home}. Start one with `crossmix coordinator train`.")
    return click.echo(format_runs(summaries))


@click.command()
@json_option
@coordinator_home
def sites(as_json: bool, home: Path) -> None:
    """Show which admitted sites are connected now."""
    from crossmix_server.runtime.connections import list_connections
    from crossmix_server.state.directory import CoordinatorStateDirectory

    connections = list_connections(CoordinatorStateDirectory(home))
    if as_json:
        return click.echo(json.dumps([dataclasses.asdict(site) for site in connections], indent=2))
    rows = [
        (site.site, "connected" if site.connected else "offline", site.since or "", site.key_fingerprint)
        for site in connections
    ]
    return click.echo(format_table(("Site", "State", "Since", "Key fingerprint"), rows))


def open_run_store(run: Path | None, home: Path) -> "RunStore":
    """Open `run`, or by default the latest run of the coordinator in `home`."""
    from crossmix_server.state.run_store import RunStore

    if (path := run or read_last_run(home)) is None:
        raise CrossmixError(f"No run has started from {home}. Start one with `crossmix coordinator train`.")
    return RunStore(path)


def _query_connection_states(home: Path) -> dict[str, str]:
    from crossmix_server.runtime.connections import list_connections
    from crossmix_server.state.directory import CoordinatorStateDirectory

    with suppress(CrossmixError):  # a simulated run has no coordinator, and a real one may not be serving
        connections = list_connections(CoordinatorStateDirectory(home))
        return {site.site: "connected" if site.connected else "offline" for site in connections}
    return {}
