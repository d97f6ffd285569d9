"""A Ray node that joins the head on loopback. `ray start --address` refuses to while Ray is confined to loopback."""

import signal

from ray._private.node import Node
from ray._private.parameter import RayParams

ports = {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0, "dashboard_agent_listen_port": None}
resources = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100_000_000}
Node(RayParams(gcs_address="127.0.0.1:6379", node_ip_address="127.0.0.1", **ports, **resources), head=False)
print("Ray runtime started")
signal.pause()
