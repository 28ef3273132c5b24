"""A Ray cluster on loopback that is given configs through Serve's REST API, as KubeRay does."""

import secrets
import sys
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from tests.support.serving.servers import eventually, free_port, running

LAUNCHER = sys.executable, "-m", "serve_app.launcher"


class Cluster:
    def __init__(self, stack, flags, key="none", **env):
        token, gcs, dashboard = secrets.token_hex(16), free_port(), free_port()
        self._stack, self._address, self.dashboard_port = stack, f"127.0.0.1:{gcs}", dashboard
        self._env = env | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        self._api = httpx.Client(
            base_url=f"http://127.0.0.1:{dashboard}/api/serve/applications/",
            headers={"authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
        )
        head = "--head", "--block", f"--port={gcs}", f"--dashboard-port={dashboard}"
        self.server = self._start(["ray", "start", *head, *flags], key)

    def add_node(self, flags):
        node = sys.executable, "-m", "tests.support.serving.worker_node"
        return self._start([*node, f"--address={self._address}", *flags])

    def _start(self, command, key="none"):
        agent_port = free_port()
        command += [f"--dashboard-agent-listen-port={agent_port}"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]  # any that is free
        node = self._stack.enter_context(
            running([*LAUNCHER, *command], free_port(), key, **self._env)
        )

        def started():
            assert node.process.poll() is None, node.log.read_text()
            return "Ray runtime started" in node.log.read_text()

        eventually(started, 120)
        node.agent_port = agent_port
        return node

    def put(self, config):
        http = config.get("http_options", {}) | {"host": "127.0.0.1", "port": self.server.port}
        # Nodes that share a machine cannot each listen on the port.
        config = config | {"http_options": http, "proxy_location": "HeadOnly"}
        reply = self._api.put("", json=config)
        assert reply.is_success, reply.text

    def deploy(self, **args):
        application = {"name": "warmroute", "import_path": "serve_app:build_app", "args": args}
        self.put({"applications": [application]})

    def application(self):
        return self._api.get("").raise_for_status().json()["applications"]["warmroute"]

    def actors(self, deployment):
        """Its running replicas, as Serve's controller knows them."""
        replicas = self.application()["deployments"].get(deployment, {}).get("replicas", [])
        return [replica for replica in replicas if replica["state"] == "RUNNING"]

    def wait_until_running(self):
        def running():
            application = self.application()
            assert application["status"] != "DEPLOY_FAILED", application
            return application["status"] == "RUNNING"

        eventually(running, 240)

    def controller(self):
        for process in self.server.processes():
            with suppress(psutil.NoSuchProcess):
                if process.cmdline() and process.cmdline()[0].startswith("ray::ServeController"):
                    return process
        return None


@contextmanager
def ray_cluster(*flags, **env):
    with ExitStack() as stack:
        yield Cluster(stack, flags, **env)
