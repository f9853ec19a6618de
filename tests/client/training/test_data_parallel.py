"""Several devices at one site, as processes on the CPU that talk through gloo."""

import multiprocessing
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load

from crossmix_client.runtime.handler import SiteHandler
from crossmix_client.training.data_parallel import DataParallelGroup
from crossmix_client.training.local_sgd import LocalSgd
from crossmix_common.config.classes import Classes
from crossmix_common.core.device import Device
from crossmix_common.models.inputs import TrainingBatch
from crossmix_common.optim.stages import build_stages
from support.local import LocalFederation
from support.tiny import tiny_study

CPU, STUDY = Device(torch.device("cpu"), bfloat16=False), tiny_study()


def assert_agreement(data_parallel, scans, classes=2):
    torch.manual_seed(scans)
    names = Classes(trained=tuple("abc"[:classes]))
    (stage,) = build_stages(STUDY, names)
    alone = LocalSgd(stage.build(), CPU, stage.loss)
    weights = alone.weights + 0.1 * torch.randn_like(alone.weights)
    pairs = (scans, 4, 8, 12, 16)
    steps = [TrainingBatch(torch.rand(pairs), torch.rand(scans, classes).softmax(1)) for _ in range(3)]
    together = data_parallel.compute_update(alone, STUDY, names, weights, steps, 0.01)
    expected = alone.compute_update(weights, steps, 0.01)
    torch.testing.assert_close(together.gradient, expected.gradient, atol=1e-4, rtol=1e-3)
    assert together.loss == pytest.approx(expected.loss, rel=1e-4)


def test_devices_share_a_batch_and_one_takes_over_when_a_worker_dies():
    before = set(multiprocessing.active_children())
    with DataParallelGroup(CPU, 2) as data_parallel:
        for scans, classes in ((4, 2), (5, 2), (1, 3)):
            assert_agreement(data_parallel, scans, classes)
        (worker,) = set(multiprocessing.active_children()) - before
        assert {socket.laddr.ip for socket in psutil.Process(worker.pid).net_connections()} == {"127.0.0.1"}

        def short_of_memory(network, inputs):
            if len(inputs[0]) > 2 and torch.is_grad_enabled() and type(network).__name__ == "ResNet":
                raise torch.OutOfMemoryError

        with torch.nn.modules.module.register_module_forward_pre_hook(short_of_memory):
            assert_agreement(data_parallel, 6, 3)
        assert data_parallel.size == 2

        worker.kill()
        worker.join()
        with mock.patch("crossmix_client.training.data_parallel.log") as log:
            assert_agreement(data_parallel, 4)
        assert data_parallel.size == 1
        assert "one device" in log.warning.call_args.args[0]


def test_a_site_with_two_devices_trains_the_same_model(tmp_path, tiny_sites):
    local, study = LocalFederation(tmp_path, tiny_sites), tiny_study()
    local.run_study(study, run_name="one")
    with DataParallelGroup(CPU, 2) as data_parallel:
        local.sites["north"] = SiteHandler(
            local.homes["north"], tiny_sites / "north", data_parallel=data_parallel
        )
        local.run_study(study, run_name="two")
        assert (data_parallel.size, torch.distributed.is_initialized()) == (2, True)
    torch.testing.assert_close(
        load(local.read_weights("two")), load(local.read_weights("one")), atol=2e-3, rtol=0
    )
