"""A Ray cluster on loopback that reports to nobody."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from unittest import mock

from tests.support import ROOT

# Ray keeps its first token for the life of a process, so a later cluster must have the same one.
_TOKEN = secrets.token_hex(32)


@contextlib.contextmanager
def private_environment():
    """Set the variables that keep a new cluster to this machine."""
    with tempfile.TemporaryDirectory() as home:  # a short path, since it will hold sockets
        # Without this file Ray asks the clouds' metadata services, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "TMPDIR": home,  # Clusters that run side by side must not see each other's files.
            "RAY_TMPDIR": home,
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            # Ray would take 20 seconds to notice that a node is gone.
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "300",
        }
        with mock.patch.dict(os.environ, variables):
            yield


@contextlib.contextmanager
def local_cluster(cpus, memory=2**30):
    """Enter it before `ray` is first imported, which is when Ray decides on loopback."""
    with private_environment():
        paths = [str(ROOT), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        import ray.data

        if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise RuntimeError("ray was imported too early to be kept to loopback")
        ray.init(num_cpus=cpus, include_dashboard=False, object_store_memory=memory)
        ray.data.DataContext.get_current().enable_progress_bars = False
        try:
            yield ray
        finally:
            ray.shutdown()


@contextlib.contextmanager
def second_node(ray, cpus):
    """Add a node to a `local_cluster`. Give its id, and a function that kills it at once."""
    if os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        raise RuntimeError("a node is kept to loopback only inside `local_cluster`")
    settings = ray._private.parameter.RayParams(
        gcs_address=ray.get_runtime_context().gcs_address,
        node_ip_address="127.0.0.1",
        num_cpus=cpus,
        num_gpus=0,
        object_store_memory=2**28,
        include_log_monitor=False,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=None,
    )
    node = ray._private.node.Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)

    def kill():
        node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)

    try:
        yield node.node_id, kill
    finally:
        kill()
