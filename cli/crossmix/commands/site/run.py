"""`crossmix site run`."""

from contextlib import ExitStack, suppress
from pathlib import Path

import click

from crossmix.commands.options import site_data, site_home
from crossmix.commands.study_options import metrics_port
from crossmix.logging.setup import configure_logging, log_failure


@click.command()
@site_data
@site_home
@metrics_port
@click.option(
    "--devices",
    type=click.IntRange(1, 64),
    envvar="CROSSMIX_DEVICES",
    show_envvar=True,
    help="How many GPUs share each batch.  [default: all that are visible]",
)
def run(data: Path, home: Path, metrics_port: int | None, devices: int | None) -> None:
    """Take part in approved studies, until stopped. It reconnects by itself after any outage."""
    configure_logging()
    with suppress(KeyboardInterrupt), log_failure(), ExitStack() as stack:
        from crossmix_client.state.directory import SiteStateDirectory

        state = SiteStateDirectory(home)
        _ = state.invitation  # fail before the slow import of torch, since a container restarts in a loop

        from crossmix_client.runtime.gpu_watch import exit_on_gpu_failure
        from crossmix_client.runtime.handler import SiteHandler
        from crossmix_client.runtime.health import HeartbeatFile
        from crossmix_client.runtime.metrics import SiteMetrics
        from crossmix_client.training.data_parallel import DataParallelGroup
        from crossmix_client.transport.agent import run_agent
        from crossmix_common.core.device import Device
        from crossmix_common.monitoring.prometheus import MetricsEndpoint

        metrics, heartbeat, device = SiteMetrics(state), HeartbeatFile(state), Device.select_device()
        callbacks = [metrics.record_sent, exit_on_gpu_failure] if device.is_cuda else [metrics.record_sent]
        site = SiteHandler(state, data, callbacks, stack.enter_context(DataParallelGroup(device, devices)))
        site.check_setup()
        if metrics_port:
            stack.enter_context(MetricsEndpoint(metrics_port, metrics.collect_samples))
        heartbeat.start(gpu=device.is_cuda)
        run_agent(site.app, site.home, heartbeat.record_contact)
