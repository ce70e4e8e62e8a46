"""A Ray cluster on loopback that reports to nobody."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.media import ROOT


def private_environment(home):
    """Return the variables that keep a new cluster to this machine. `home` is a new folder."""
    # Without this file Ray asks the clouds' metadata services where it is, even with reports off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
        "RAY_USAGE_STATS_ENABLED": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def local_cluster(cpus, memory=2**30):
    """Enter it before `ray` is first imported, which is when Ray decides on loopback."""
    with tempfile.TemporaryDirectory() as home:  # short, since it will hold sockets
        paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        with mock.patch.dict(os.environ, private_environment(home), PYTHONPATH=paths):
            import ray.data

            if ray.util.get_node_ip_address() != "127.0.0.1":
                raise RuntimeError("ray was imported too early to be kept to loopback")
            ray.init(num_cpus=cpus, include_dashboard=False, object_store_memory=memory)
            ray.data.DataContext.get_current().enable_progress_bars = False
            try:
                yield ray
            finally:
                ray.shutdown()
