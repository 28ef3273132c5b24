"""`ray start --address` for a cluster that is kept to 127.0.0.1, which that command does not join.

It makes the node as `ray.cluster_utils` does.
"""

import argparse
import json
import signal

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--address", dest="gcs_address")
    parser.add_argument("--num-cpus", type=int)
    parser.add_argument("--resources", type=json.loads)
    for port in "dashboard-agent-listen-port", "min-worker-port", "max-worker-port":
        parser.add_argument(f"--{port}", type=int)
    node = Node(RayParams(node_ip_address="127.0.0.1", **vars(parser.parse_args())), head=False)
    print("Ray runtime started", flush=True)
    signal.pause()
