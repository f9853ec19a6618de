"""Flower's FedAvg on one flat array, with sites that compute nothing."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    job, samples = json.loads(str(context.run_config["job"])), []
    strategy = FedAvg(
        fraction_evaluate=0, min_train_nodes=job["site_count"], min_available_nodes=job["site_count"]
    )
    weights = ArrayRecord([np.random.default_rng(0).standard_normal(job["weight_count"], np.float32)])
    result = strategy.start(
        grid, weights, job["round_count"], evaluate_fn=lambda *_: samples.append({"wall_s": time.time()})
    )
    assert len(result.train_metrics_clientapp) == job["round_count"]
    Path(job["output_path"]).write_text(json.dumps(samples))


@client.train()
def handle_train(message: Message, context: Context) -> Message:
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    update = ArrayRecord([weights + np.float32(context.node_id % 997 / 997)])
    return Message(
        RecordDict({"arrays": update, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message
    )
