"""The processes that share each step. Usually there is one."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")

BUCKET_NUMBERS = 2**24
CHUNK_BYTES = 2**26
TIMEOUT = timedelta(hours=3)  # One process may be downloading a model while the others wait.


def backend() -> str:
    """Windows has no NCCL."""
    return "nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"


@dataclass(frozen=True)
class Distributed:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    restarts: int = 0
    """How often the processes were started again because memory ran out."""
    catch_up: Callable[[], None] = field(default=lambda: None)
    """Called before each exchange. A sharded model's other processes may need this one until then."""

    @classmethod
    def join(cls, restarts: int) -> "Distributed":
        """In a process that torchrun started."""
        rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        joined = cls(rank, size, local_rank, restarts)
        if torch.cuda.is_available():
            torch.cuda.set_device(joined.local_rank)
        dist.init_process_group(backend(), timeout=TIMEOUT)
        return joined

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Value], sizes: Sequence[int]) -> list[Value]:
        """This process's part, such that all parts are about equally large."""
        loads, own = [0] * self.size, []
        for index in sorted(range(len(items)), key=lambda index: -sizes[index]):
            lightest = loads.index(min(loads))
            loads[lightest] += sizes[index]
            own += [index] * (lightest == self.rank)
        return [items[index] for index in sorted(own)]

    def total(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return list(numbers)
        self.catch_up()
        summed = torch.tensor(numbers, dtype=torch.float64, device="cuda" if backend() == "nccl" else "cpu")
        dist.all_reduce(summed)
        return summed.tolist()

    def gather(self, value: Value) -> list[Value]:
        """Every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            self.catch_up()
            dist.all_gather_object(values, value)
        return values

    def add_up_gradients(self, weights: Sequence[Tensor]) -> None:
        """Once a step. DDP's own hooks would need every process to take the same number of passes."""
        if self.size == 1:
            return
        self.catch_up()
        bucket: list[Tensor] = []
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            bucket.append(weight.grad)
            if weight is weights[-1] or sum(map(Tensor.numel, bucket)) >= BUCKET_NUMBERS:
                flat = torch.cat([gradient.flatten() for gradient in bucket])
                dist.all_reduce(flat)
                for gradient, summed in zip(
                    bucket, flat.split([part.numel() for part in bucket]), strict=True
                ):
                    gradient.copy_(summed.view_as(gradient))
                bucket.clear()

    def broadcast(self, value: Value) -> Value:
        """The main process's `value`, in every process."""
        box = [value]
        if self.size > 1:
            self.catch_up()
            dist.broadcast_object_list(box)
        return box[0]

    def broadcast_folder(self, folder: Path | None, scratch: Path) -> Path | None:
        """The main process's flat `folder`, or on another machine a copy, since that need not share its disk."""
        files = self.broadcast(sorted(folder.iterdir()) if self.is_main and folder else [])
        if not files:
            return None
        is_beside_main = self.rank == self.local_rank
        if all(self.gather(is_beside_main)):
            return files[0].parent
        copy = Path(tempfile.mkdtemp(dir=scratch)) / files[0].parent.name
        copy.mkdir()
        for file in files:
            with file.open("rb") if is_beside_main else (copy / file.name).open("wb") as stream:
                while chunk := self.broadcast(stream.read(CHUNK_BYTES) if self.is_main else b""):
                    if not is_beside_main:
                        stream.write(chunk)
        return files[0].parent if is_beside_main else copy
