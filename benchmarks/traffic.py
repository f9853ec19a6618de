"""A site's bytes under the `paper` preset, against float32 weights down and up in every round.

    python benchmarks/traffic.py

The sizes are those of a real run's messages. They do not depend on the scans, so the grid is small.
The total covers all the preset's rounds, set-up, delivery, and one resynchronization after a restart.
"""

import json
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from federation import count_weights, write_placeholder_sites
from flwr.app import Context

from crossmix_client.runtime.handler import REQUESTS, SiteHandler
from crossmix_common.config.study import StudyConfig
from crossmix_common.protocol.messages import decode
from crossmix_common.protocol.messages.rounds import ProjectRequest, StateChunk, TrainRequest
from crossmix_lab.simulation.runner import simulate
from crossmix_server.aggregation.aggregator import PowerSgdAggregator

ROUND_COUNT = 3
"""The first sends the initial weights, the second is typical, and the third is made to resynchronize."""


def measure_traffic() -> dict[str, object]:
    preset = StudyConfig.from_preset(preset="paper")
    study = StudyConfig.from_preset(
        preset="paper",
        holdout=0,
        training={"rounds": ROUND_COUNT, "batch_size": 2},
        preparation={"shape": (16, 32, 32)},
    )
    byte_counts: Counter[str] = Counter()
    handle_request, run_round, train_requests = SiteHandler.handle_request, PowerSgdAggregator.run_round, []

    def count_bytes(handler: SiteHandler, body: bytes, context: Context) -> bytes:
        reply = handle_request(handler, body, context)
        if handler.home.name == "site0":
            request, category = decode(body, *REQUESTS), "once"
            if isinstance(request, TrainRequest):
                train_requests.append(request.round)
            if isinstance(request, TrainRequest | ProjectRequest):
                category = f"round{train_requests[-1]}"
            elif isinstance(request, StateChunk) and train_requests:
                category = "resync"
            byte_counts[category] += len(body) + len(reply)
        return reply

    def run_round_with_resync(aggregator: PowerSgdAggregator, *, is_new_setup: bool) -> float:
        return run_round(aggregator, is_new_setup=is_new_setup or len(train_requests) == ROUND_COUNT - 1)

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(SiteHandler, "handle_request", count_bytes),
        mock.patch.object(PowerSgdAggregator, "run_round", run_round_with_resync),
    ):
        write_placeholder_sites(Path(scratch, "sites"), 2)
        simulate(Path(scratch, "sites"), Path(scratch, "run"), study)
    rounds, dense_round_bytes = preset.training.rounds, 2 * 4 * count_weights(preset)
    total_bytes = byte_counts["once"] + rounds * byte_counts["round1"] + byte_counts["resync"]
    return {
        "bytes_vs_float32": rounds * dense_round_bytes / total_bytes,
        "dense_round_bytes": dense_round_bytes,
        "round_bytes": byte_counts["round1"],
        "resync_bytes": byte_counts["resync"],
        "setup_and_delivery_bytes": byte_counts["once"],
        "total_bytes": total_bytes,
    }


if __name__ == "__main__":
    print(json.dumps(measure_traffic(), indent=2))
