"""What Ray runs on a node: the parent of one worker. Requests and pages never pass through it."""

import asyncio

import ray
from msgspec import structs

from ekiden.core.cluster_config import Address
from ekiden.core.errors import StartupError
from ekiden.core.messages import Launch, Peering, Share
from ekiden.front.launch import WorkerProcess
from ekiden.front.model import find_model
from ekiden.front.placement.local import with_files


class Keeper:
    """Its worker ends when it does, however that happens."""

    def __init__(self) -> None:
        self._process = WorkerProcess()
        self._ended = asyncio.Event()

    async def host(self) -> str:
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    async def load(self, launch: Launch, cluster_key: str) -> str:
        """`launch.folder` is the model's name or path, to be found from here. Returns the worker's address."""
        found = await asyncio.to_thread(find_model, launch.folder, launch.options)
        if found.spec != launch.spec:
            raise StartupError(f"the model {launch.folder!r} has another shape there than at the front")
        launch = await asyncio.to_thread(with_files, launch, found)
        host = await self.host()
        self._process.load(structs.replace(launch, share=_share(), peering=Peering(host=host, key=cluster_key)))
        await self._process.wait_ready(lambda loading: None)
        return f"tcp://{Address(host, self._process.tcp_port)}"

    async def watch(self) -> None:
        """Returns when the worker, which is ready, has ended."""
        with self._process.when_readable(self._ended.set):
            await self._ended.wait()

    async def kill(self) -> str:
        ending = await self._process.kill()
        self._process.close()
        return ending

    async def close(self) -> None:
        self._process.close()


def _share() -> Share:
    """A worker has its GPUs to itself. On CPUs it takes the part of the node that Ray has set aside for it."""
    context = ray.get_runtime_context()
    if not (cpus := context.get_assigned_resources().get("CPU")):  # type: ignore[no-untyped-call]
        return Share()
    [node] = [node for node in ray.nodes() if node["NodeID"] == context.get_node_id()]  # type: ignore[no-untyped-call]
    return Share(0, int(node["Resources"]["CPU"] // cpus))
