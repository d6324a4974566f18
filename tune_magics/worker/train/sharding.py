"""Divide the matrices of a model's layers among the processes, with FSDP2.

The embedding, the head, the norms and any adapter stay whole in every process. Each pass gathers every layer from all
processes, so one that has nothing to compute must still take part: see `Shards.catch_up`.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from tune_magics.errors import TuneError
from tune_magics.records.models import TrainPlan
from tune_magics.worker.loading import DTYPES, skeleton_of

MOMENTS = ("exp_avg", "exp_avg_sq")
M_MMAP_THRESHOLD = -3


class Work(IntEnum):
    """What a process needs the others for. Of those that are asked for at one time, the highest goes first."""

    NOTHING = 0
    LEARNING = 1
    FORWARD = 2
    REFERENCE = 3
    WEIGHTS = 4
    MOMENTS = 5


class OutOfStep(BaseException):
    """A pass broke off, as when memory runs out, and the other processes wait in the middle of theirs.

    It is no `Exception`, because no retry inside this process can mend that.
    """


class Shards:
    """Load the model inside `loading`, put any adapter on, and then call `divide`."""

    def __init__(self, plan: TrainPlan, config: Any, trust_remote_code: bool) -> None:
        if torch.__version__ < "2.7":
            raise TuneError(
                f"Sharding needs torch 2.7 or newer, and this is {torch.__version__}.", "Upgrade torch."
            )
        with suppress(AttributeError, OSError, TypeError):  # Only glibc has it.
            # On its heap, the holes that whole matrices leave would add up to more than the model.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
        self._plan, self._rank, self._size = plan, dist.get_rank(), dist.get_world_size()
        self._layer_classes = {
            type(layer).__name__ for layer in _layers(skeleton_of(config, trust_remote_code))
        }
        self._own_rows: dict[Tensor, Tensor] = {}
        """This process's part of each weight that is loaded and not yet divided."""
        self._learning: dict[Any, Tensor] = {}
        """For each divided weight that learns, this process's part as a plain tensor, which the optimizer gets."""
        self._reference: list[Tensor] = []
        self._under_way = self._wanted_forward = Work.NOTHING
        self._is_idle = False
        self.idle_pass: Callable[[], object] = lambda: None
        """A forward and a backward pass that add nothing to any gradient. The loop supplies it."""
        self.optimizer: Any = None

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around `from_pretrained`. As each matrix arrives, keep this process's rows and let the rest go."""
        layers: list[nn.Module] = []
        stand_ins: dict[tuple[Any, ...], Tensor] = {}

        def note(_: nn.Module, __: str, module: Any) -> None:
            if type(module).__name__ in self._layer_classes:
                layers.append(module)

        @cache  # By the first weight, bitsandbytes has put its own modules in.
        def inside_layers() -> set[nn.Module]:
            return {module for layer in layers for module in layer.modules()}

        def keep_own_rows(module: Any, _: str, weight: Any) -> None:
            if weight is None or weight.is_meta or module not in inside_layers() or not self._divides(weight):
                return
            if quant_state := getattr(weight, "quant_state", None):
                module.quant_state = quant_state
            self._own_rows[weight] = self._rows_of(_as_numbers(weight.data)).clone()
            # peft and transformers still look at it, so one matrix of each shape stands in for all.
            kind = (weight.shape, weight.dtype, weight.device)
            if kind not in stand_ins:
                stand_ins[kind] = torch.zeros_like(weight.data)
            weight.data = stand_ins[kind]

        with (
            patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"),  # It would read far ahead.
            register_module_module_registration_hook(note),
            register_module_parameter_registration_hook(keep_own_rows),
        ):
            yield

    def _divides(self, weight: Tensor) -> bool:
        """FSDP wants one number type in a layer."""
        if self._plan.tuning == "qlora":
            return weight.dtype == torch.uint8 and weight.numel() % 4 == 0
        loaded_as = DTYPES["fp32" if self._plan.tuning == "full" else self._plan.precision]
        # A convolution's few weights stay whole.
        return weight.dtype == loaded_as and weight.ndim >= 2 and min(weight.shape) > 1

    def _rows_of(self, whole: Tensor) -> Tensor:
        """FSDP cuts as `torch.chunk` does, so the last process may get fewer rows, or none."""
        count = -(-len(whole) // self._size)
        return whole[self._rank * count :][:count]

    @torch.no_grad()
    def divide(self, model: Any) -> None:
        """`model` is transformers' own, inside any adapter's wrapper."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self._model, self._layers, decoder = model, _layers(model), model.get_decoder()
        whole = {weight for weight in model.parameters() if weight not in self._own_rows}
        options: dict[str, Any] = {"mesh": init_device_mesh(model.device.type, (self._size,))}
        narrow = DTYPES[self._plan.precision]
        if self._plan.tuning == "full" and narrow != torch.float32:
            # Autocast alone would keep a 16-bit copy of every layer. These weights then need it in every pass.
            decoder.forward, model.computes_in = (
                torch.autocast(model.device.type, narrow)(decoder.forward),
                narrow,
            )
            options["mp_policy"] = MixedPrecisionPolicy(narrow, torch.float32, cast_forward_inputs=False)
        for layer, earlier in zip(self._layers, [self._layers[0], *self._layers], strict=False):
            for module in layer.modules():
                for name, weight in module.named_parameters(recurse=False):
                    if weight in self._own_rows:
                        # FSDP takes only this process's rows, so the others need no values.
                        restored = torch.empty_like(_as_numbers(weight.data))
                        self._rows_of(restored).copy_(self._own_rows.pop(weight))
                        module.register_parameter(name, nn.Parameter(restored, weight.requires_grad))
            fully_shard(layer, ignored_params=whole, **options)
            # By default FSDP goes by the passes that it has seen, and those differ between processes.
            layer.set_modules_to_backward_prefetch([earlier])
        if self._own_rows:
            raise TuneError(
                f"The layers of this {model.config.model_type} model cannot be sharded.", "Add --no-shard."
            )
        fully_shard(decoder, ignored_params=whole, **options)
        # FSDP sets itself up, and may move the shards, at its first pass.
        decoder(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
        self._learning = {
            weight: weight.to_local().detach().requires_grad_()
            for weight in model.parameters()
            if weight not in whole and weight.requires_grad
        }
        decoder.register_forward_pre_hook(self._before_pass, prepend=True)
        decoder.register_forward_hook(self._after_pass)

    @property
    def learning(self) -> list[Tensor]:
        return list(self._learning.values())

    def own(self, weight: Tensor) -> Tensor:
        """What this process's optimizer updates of a weight."""
        return self._learning.get(weight, weight)

    def catch_up(self) -> None:
        """Take part in the others' passes until all are done. It must come before any other exchange."""
        self._await(Work.NOTHING)

    def _await(self, wanted: Work) -> None:
        if self._under_way:
            raise OutOfStep
        while True:
            highest = torch.tensor([wanted], device=self._model.device)
            dist.all_reduce(highest, dist.ReduceOp.MAX)
            if (work := Work(int(highest))) == wanted:
                return
            self._under_way = work
            self._take_part(work)
            self._under_way = Work.NOTHING

    def _take_part(self, work: Work) -> None:
        if work == Work.LEARNING:
            self._is_idle = True
            self.idle_pass()
            self._is_idle = False
        elif work in (Work.WEIGHTS, Work.MOMENTS):
            for weight, part in self._parts(work):
                self._gathered(weight, part)
        else:
            self._swap_for(work)
            for layer in self._layers:
                layer.unshard()
                layer.reshard()
            self._swap_for(work)

    def _before_pass(self, *_: Any) -> None:
        if self._is_idle:
            return
        work = self._wanted_forward or (Work.LEARNING if torch.is_grad_enabled() else Work.FORWARD)
        self._await(work)
        self._under_way = work
        self._swap_for(work)

    def _after_pass(self, *_: Any) -> None:
        if self._under_way != Work.LEARNING:
            self._swap_for(self._under_way)
            self._under_way = Work.NOTHING

    def after_backward(self) -> None:
        self._under_way = Work.NOTHING

    def keep_reference(self) -> None:
        self._reference = [part.detach().clone() for part in self.learning]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Passes in here meet the weights as `keep_reference` found them."""
        self._wanted_forward = Work.REFERENCE if self._reference else Work.NOTHING
        try:
            yield
        finally:
            self._wanted_forward = Work.NOTHING

    def _swap_for(self, work: Work) -> None:
        """In place, since FSDP holds on to the memory of its shards."""
        for number, part in enumerate(self.learning if work == Work.REFERENCE else ()):
            kept, self._reference[number] = self._reference[number], part.detach().clone()
            part.data.copy_(kept)

    def take_gradients(self) -> None:
        """Hand the step's gradients to the optimizer. FSDP averages them over the processes, and we add."""
        for weight, part in self._learning.items():
            found, weight.grad = weight.grad, None
            part.grad = torch.zeros_like(part) if found is None else found.to_local().mul_(self._size)

    def forget_gradients(self) -> None:
        """Before each try of a step."""
        if self._under_way:
            raise OutOfStep
        for weight in self._learning:
            weight.grad = None

    def _parts(self, work: Work) -> list[tuple[Tensor, Tensor]]:
        if work == Work.WEIGHTS:
            return list(self._learning.items())
        state = self.optimizer.state
        return [
            (weight, state[part][name])
            for weight, part in self._learning.items()
            for name in MOMENTS
            if state.get(part)
        ]

    def _gathered(self, weight: Any, part: Tensor) -> Tensor:
        divided = type(weight).from_local(
            part.detach(), weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )
        return divided.full_tensor()

    def _on_disk(self, work: Work, scratch: Path) -> dict[Tensor, Tensor]:
        """The whole of each part, mapped from a file, so that they need not fit in memory together."""
        self._await(work)
        scratch.mkdir(parents=True, exist_ok=True)
        mapped = {}
        for number, (weight, part) in enumerate(self._parts(work)):
            file = scratch / f"{work.name}-{number}"
            # Written, not stored through the map: on a full disk that would kill the process.
            self._gathered(weight, part).cpu().numpy().tofile(file)
            mapped[part] = torch.from_file(str(file), True, weight.numel(), dtype=part.dtype).view(
                weight.shape
            )
        return mapped

    def whole_weights(self, scratch: Path) -> dict[str, Tensor]:
        """The state dict that one process would have. Call it in the main process, while the others catch up."""
        mapped = self._on_disk(Work.WEIGHTS, scratch)
        whole = {name: mapped[self._learning[weight]] for name, weight in self._divided().items()}
        return self._model.state_dict() | whole

    def whole_optimizer(self, scratch: Path) -> dict[str, Any]:
        """The same for the optimizer."""
        mapped, saved = self._on_disk(Work.MOMENTS, scratch), self.optimizer.state_dict()
        state = {
            number: {name: mapped.get(value, value) for name, value in moments.items()}
            for number, moments in saved["state"].items()
        }
        return saved | {"state": state}

    def own_moments(self, state: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
        """This process's part of a whole optimizer's state."""
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        parts = set(self.learning)
        for number, moments in state.items():
            if weights[number] in parts:
                if moments.keys() != {"step", *MOMENTS}:
                    raise TuneError("This run's optimizer cannot be sharded.", "Add --no-shard.")
                moments |= {name: self._rows_of(moments[name]).clone() for name in MOMENTS}
        return state

    @torch.no_grad()
    def restore(self, load: Callable[[], Any]) -> None:
        """Take this process's part of the weights of the model that `load` gives."""
        with self.loading():
            saved = load()
        own = self._model.state_dict(keep_vars=True)
        for name, value in saved.state_dict(keep_vars=True).items():
            self.own(own[name]).copy_(self._own_rows.pop(value, value))

    def _divided(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._model.named_parameters() if weight in self._learning}


def _layers(model: Any) -> list[Any]:
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))


def _as_numbers(weight: Tensor) -> Tensor:
    """FSDP takes bytes only from torch 2.12. As 16-bit floats, a GPU's copies could rewrite those that look like NaN."""
    return weight.view(-1).view(torch.float32)[:, None] if weight.dtype == torch.uint8 else weight
