"""Runs a network's blocks through torch.compile, once they have reproduced the plain blocks' results."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fire_train.networks.cuda.trials import check_close, own_autograd
from fire_train.networks.layout import on_gpu
from fire_train.runtime import fast_paths

MAX_SHAPES = 2
BACKEND: Any = "inductor"


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """One compilation serves all blocks of one width and size."""
    from torch._dynamo import config
    from torch._functorch import config as autograd_config

    # The compiler advises TF32, which would cost the fp32 steps their precision, and warns of its own deprecations.
    warnings.filterwarnings("ignore", module=r"torch\._inductor")
    config.recompile_limit = max(config.recompile_limit, 64)
    config.optimize_ddp = False  # it would cut a block into pieces, to overlap a reduction that comes once a step
    autograd_config.force_non_lazy_backward_lowering = True  # so it fails in the forward call, which can fall back
    return torch.compile(function, dynamic=False, backend=BACKEND)


class Compiled:
    """Stands in for a residual block's method. It compiles for the first shapes that come, and runs others as they are.

    The method's first arguments are the tensors that it adds to. `tried` is shared by the blocks of a network.
    """

    def __init__(self, block: nn.Module, name: str, with_gradient: bool, tried: set[Hashable]) -> None:
        self.block, self.name, self.with_gradient, self.tried = block, name, with_gradient, tried
        self.sizes = tuple(parameter.shape for parameter in block.parameters())
        self.shapes: set[Hashable] = set()

    def __call__(self, x: Tensor, *others: Any) -> Any:
        function, shape = getattr(type(self.block), self.name), (x.shape, x.dtype)
        if on_gpu(x) and x.requires_grad == self.with_gradient and fast_paths.usable(fast_paths.COMPILED):
            if len(self.shapes) < MAX_SHAPES:
                self.shapes.add(shape)
            try:
                if shape in self.shapes:
                    if (shape, self.sizes) not in self.tried:
                        self._try(function, (x, *others))
                        self.tried.add((shape, self.sizes))
                    return _compiled(function)(self.block, x, *others)
            except torch.utils.checkpoint._StopRecomputationError:  # how a recomputation ends early
                raise
            except Exception as error:
                fast_paths.give_up(fast_paths.COMPILED, error)
        return function(self.block, x, *others)

    def _try(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        """The compiler rounds in other places than the plain block, so both are held against that block in fp32."""
        with own_autograd(inputs[0].device):
            exact = self._results(function, inputs, torch.float32)
            plain, found = (self._results(each, inputs, inputs[0].dtype) for each in (function, _compiled(function)))
        for (ours, _), (theirs, _), (wanted, given) in zip(found, plain, exact, strict=True):
            check_close(ours, wanted, plain=theirs, given=given)
        fast_paths.passed.add(fast_paths.COMPILED)

    def _results(
        self, function: Callable[..., Any], inputs: tuple[Any, ...], dtype: torch.dtype
    ) -> list[tuple[Tensor, Tensor | None]]:
        """The outputs and gradients on copies of the inputs, each with what the residual path alone would give."""

        def copy(tensor: Tensor) -> Tensor:
            kind = dtype if tensor.dtype == inputs[0].dtype else tensor.dtype
            return tensor.detach().to(kind, copy=True).requires_grad_(tensor.requires_grad)

        copies = tree_map_only(Tensor, copy, inputs)
        outputs = tree_leaves(function(self.block, *copies))
        results: list[tuple[Tensor, Tensor | None]] = list(zip(map(Tensor.detach, outputs), inputs, strict=False))
        if self.with_gradient:
            upstream = [given.detach().sign().to(dtype) for given in inputs[: len(outputs)]]
            leaves = [t for t in (*tree_leaves(copies), *self.block.parameters()) if t.requires_grad]
            gradients = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
            of_weights = [gradient.flatten() for gradient in gradients[len(outputs) :] if gradient is not None]
            results += [*zip(gradients, upstream, strict=False), (torch.cat(of_weights), None)]
        return results


def compile_blocks(blocks: list[nn.Module], name: str, training: bool) -> bool:
    """Tells whether that changed anything."""
    with_gradient = training and any(p.requires_grad for block in blocks for p in block.parameters())
    new = [block for block in blocks if getattr(vars(block).get(name), "with_gradient", None) != with_gradient]
    tried: set[Hashable] = set()
    for block in new:
        setattr(block, name, Compiled(block, name, with_gradient, tried))
    return bool(new)
