"""torchft's network parts, made to listen on one address only, and to outlive the lighthouse.

As they come, they take every interface. This reaches into torchft, whose version is pinned for that reason.
"""

import contextlib
import logging
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from loratrain.plugins.diloco._roster import torchft
from loratrain.prepare.storage import key

torchft_manager = torchft("manager")
logging.getLogger("torchft").setLevel(logging.CRITICAL)  # a failed round gets one line from the plugin

HEADER_TAG = 0
SLICE_TAG = 1
SUM_TAG = 2
CONNECT_TIMEOUT = timedelta(seconds=5)
REGROUP_SECONDS = CONNECT_TIMEOUT.total_seconds()  # within which all replicas have tried the lighthouse again
PREFIX_KEY = "prefix"
NOT_CONNECTED = -1  # as torchft's quorum id
FIRST_QUORUM = 1


@contextlib.contextmanager
def _fresh_prefix(store: dist.Store, rank: int) -> Iterator[dist.Store]:
    """An empty part of the store. Gloo leaves its addresses behind, and would dial them if a quorum's id came again."""
    if rank == 0:
        store.set(PREFIX_KEY, str(uuid.uuid4()))
    try:
        yield dist.PrefixStore(store.get(PREFIX_KEY).decode(), store)
    finally:
        if rank == 0:  # Gloo has waited for all ranks, so they have read it
            store.delete_key(PREFIX_KEY)


class Link(torchft("process_group").ProcessGroupGloo):  # type: ignore[misc]
    """A Gloo process group between the replicas. A small header travels with each all-reduce."""

    def __init__(self, address: str, timeout: timedelta, dtype: torch.dtype, own_header: Callable[[], Tensor]) -> None:
        super().__init__(timeout)
        self.address = address
        self.dtype = dtype  # of what is sent
        self.own_header = own_header
        self.headers = torch.empty(0)  # [replicas, fields], from the last all-reduce

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self.address, lazy_init=False)]
        options._timeout = self._timeout
        group = dist.ProcessGroup(store, rank, world_size)
        backend_type = dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(backend_type)
        with _fresh_prefix(store, rank) as addresses:
            backend = gloo(addresses, rank, world_size, options)
        group._register_backend(torch.device("cpu"), backend_type, backend)
        return group

    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:
        """A reduce-scatter and an all-gather, in two trips. Gloo's own ring waits for a round trip every megabyte."""
        rank = self.parent.rank()
        size = self.size()
        others = [other for other in range(size) if other != rank]
        slices = tensors[0].to(self.dtype).tensor_split(size)  # replica n sums slice n
        addends = slices[rank].repeat(size, 1)  # [replicas, own slice]; the others' rows are received
        sums = [torch.empty_like(values) for values in slices]
        self.headers = self.own_header().repeat(size, 1)

        scattering = []
        gathering = []
        for other in others:
            scattering.append(self.recv([self.headers[other]], other, HEADER_TAG))
            scattering.append(self.recv([addends[other]], other, SLICE_TAG))
            gathering.append(self.recv([sums[other]], other, SUM_TAG))
        for other in others:
            scattering.append(self.send([self.headers[rank]], other, HEADER_TAG))
            scattering.append(self.send([slices[other]], other, SLICE_TAG))
        for work in scattering:
            work.wait()

        sums[rank].copy_(addends.sum(0, dtype=torch.float32))
        for other in others:
            gathering.append(self.send([sums[rank]], other, SUM_TAG))
        for work in gathering:
            work.wait()
        tensors[0].copy_(torch.cat(sums))
        return torchft("work")._DummyWork([tensors[0]])


class HealingTransport:
    """Brings the state to a replica that is behind, as bare tensors over the link. torchft's opens an HTTP server."""

    def __init__(self, link: Link, state: Callable[[], list[Tensor]]) -> None:
        self.link = link
        self.state = state

    def send_checkpoint(self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta) -> None:
        for rank in dst_ranks:
            for tag, values in enumerate(state_dict["user"]["default"]):
                self.link.send([values], rank, tag).wait()

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> dict[str, Any]:
        received = [torch.empty_like(values) for values in self.state()]
        for tag, values in enumerate(received):
            self.link.recv([values], src_rank, tag).wait()
        return {"user": {"default": received}, "torchft": {"step": step, "batches_committed": 0}}

    def metadata(self) -> str:
        return ""

    def disallow_checkpoint(self) -> None: ...

    def shutdown(self, wait: bool = True) -> None: ...


class QuorumClient:
    """Stands between torchft and the lighthouse, which after a restart knows no one and counts from 1 again."""

    def __init__(self, client: Any, forget_quorum: Callable[[], None]) -> None:
        self.client = client
        self.forget_quorum = forget_quorum
        self.should_commit = client.should_commit
        self.members: list[str] = []  # of the last quorum

    def _quorum(self, **request: Any) -> Any:
        quorum = self.client._quorum(**request)
        if self.is_premature(quorum):
            time.sleep(REGROUP_SECONDS)
            quorum = self.client._quorum(**request)
        self.members = quorum.replica_ids

        # torchft connects anew only when the id changes, so the id must change with the members.
        quorum.quorum_id = int(key(quorum.quorum_id, self.members)[:15], 16)  # as much as fits an int64
        if _someone_is_behind(quorum):  # it may have kept a link of this id, which the others have since left
            self.forget_quorum()
        return quorum

    def is_premature(self, quorum: Any) -> bool:
        """A new lighthouse grants its first quorum to whoever finds it first."""
        if _someone_is_behind(quorum):  # it remembers other members, and all must decide alike
            return False
        return quorum.quorum_id == FIRST_QUORUM and not set(self.members) <= set(quorum.replica_ids)


def _someone_is_behind(quorum: Any) -> bool:
    return bool(quorum.max_world_size < quorum.replica_world_size)


class Manager(torchft_manager.Manager):  # type: ignore[misc,name-defined]
    """Finds each round's quorum, heals, and commits. It stands for the whole replica, as its only rank."""

    def __init__(
        self,
        link: Link,
        name: str,
        lighthouse: tuple[str, int],
        state: Callable[[], list[Tensor]],
        load_state: Callable[[list[Tensor]], None],
        timeout: timedelta,
        quorum_timeout: timedelta,
    ) -> None:
        address = link.address
        listener = socket.create_server((address, 0))
        store_port = listener.getsockname()[1]
        self.store = dist.TCPStore(address, store_port, is_master=True, master_listen_fd=listener.detach())

        # As rank 0, torchft would start this server itself, with no way to say where. Any other rank looks it up
        # in the store. So the server is started here, and the manager is set up as rank 1 and then made rank 0.
        replica_id = f"{name}:{uuid.uuid4()}"  # a restarted replica must not be taken for its earlier self
        server = torchft_manager.ManagerServer(
            replica_id=replica_id,
            lighthouse_addr="http://{}:{}".format(*lighthouse),
            hostname=address,
            bind=f"{socket.gethostbyname(address)}:0",
            store_addr=f"{address}:{store_port}",
            world_size=1,
            heartbeat_interval=timedelta(seconds=0.5),
            connect_timeout=CONNECT_TIMEOUT,
            quorum_retries=10**6,  # through a lighthouse's restart
        )
        self.store.set(torchft_manager.MANAGER_ADDR_KEY, server.address())
        self.store.set(torchft_manager.REPLICA_ID_KEY, replica_id)
        super().__init__(
            link,
            load_state,
            state,
            min_replica_size=1,
            use_async_quorum=False,
            timeout=timeout,
            connect_timeout=CONNECT_TIMEOUT,
            quorum_timeout=quorum_timeout,
            rank=1,
            world_size=1,
            store_addr=address,
            store_port=store_port,
            replica_id=name,
            checkpoint_transport=HealingTransport(link, state),
            init_sync=False,
        )
        self._group_rank = 0
        self._manager = server  # which `shutdown` stops
        self._client: Any = QuorumClient(self._client, self.forget_quorum)

    def forget_quorum(self) -> None:
        self._quorum_id = NOT_CONNECTED

    def shutdown(self, wait: bool = True) -> None:
        super().shutdown(wait)
        self._manager = None  # only dropping the server ends a wait for a quorum, which would hold up the exit

    def register_state_dict_fn(self, key: str, *functions: Any) -> None:
        if key == "default":  # ours. The fragments' own would change the global weights while they are being saved
            super().register_state_dict_fn(key, *functions)
