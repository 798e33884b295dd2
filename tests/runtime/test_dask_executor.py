import os
import signal
import socket

import numpy as np
import pytest

import panoweave
from panoweave import simulation as sim
from support.panoramas import LENS, save_photos

distributed = pytest.importorskip("distributed")

from panoweave.runtime.dask_executor import DaskExecutor


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    return save_photos(
        tmp_path_factory.mktemp("cluster"),
        sim.simulate_captures(sim.generate_row_angles(5), LENS, angle_jitter=1, noise=1),
    )[0].parent


@pytest.fixture
def remote_task_names(monkeypatch):
    """The names of the tasks whose results came from workers."""
    names, stream_tasks = set(), DaskExecutor.stream_tasks

    def record_tasks(executor, task, *arguments):
        for result in stream_tasks(executor, task, *arguments):
            names.add(task.__name__)
            yield result

    monkeypatch.setattr(DaskExecutor, "stream_tasks", record_tasks)
    return names


def test_worker_termination_does_not_change_output(photo_directory, monkeypatch, remote_task_names):
    monkeypatch.chdir(photo_directory.parent)  # the workers use a different working directory
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        client.run(os.chdir, "/")
        pids_to_kill = list(client.run(os.getpid).values())[:1]

        def kill_worker(stage, done, total):
            if stage == "rendering" and 0 < done < total / 2 and pids_to_kill:
                os.kill(pids_to_kill.pop(), signal.SIGTERM)

        image = panoweave.stitch(
            photo_directory.name, scale=3, cluster=cluster.scheduler_address, job=panoweave.Job(kill_worker)
        )
        assert not pids_to_kill
        assert any(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert "render_block" in remote_task_names
    assert np.array_equal(image, panoweave.stitch(photo_directory.name, scale=3))


def test_local_cluster_matches_in_process_alignment(photo_directory, remote_task_names):
    pytest.importorskip("cryptography")
    in_process, clustered = (
        panoweave.align(photo_directory, jobs=1, cluster=cluster).panoramas[0] for cluster in (None, "local")
    )
    assert {"_screen_photo", "match_photo_pair"} <= remote_task_names
    assert np.array_equal(*(p.alignment.cameras[2].world_from_camera for p in (in_process, clustered)))


def test_unreachable_scheduler_raises_error(photo_directory, monkeypatch):
    monkeypatch.setattr("panoweave.runtime.dask_executor.CONNECT_TIMEOUT", 0.2)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(panoweave.PanoweaveError, match="no Dask scheduler"):
            panoweave.align(photo_directory, cluster=f"127.0.0.1:{bound_socket.getsockname()[1]}")


def test_cluster_without_workers_warns_and_then_fails(photo_directory, monkeypatch, caplog):
    monkeypatch.setattr("panoweave.runtime.dask_executor.WORKER_TIMEOUT", 0.2)
    with (
        distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster,
        pytest.raises(panoweave.PanoweaveError, match="has no worker"),
    ):
        panoweave.align(photo_directory, cluster=cluster.scheduler_address)
    assert "Waiting up to" in caplog.text
