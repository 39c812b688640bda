"""The two halves of a block, and what each says of itself: what it can do, what it costs, what memory it keeps.

The defaults are the safe answers, so a new layer needs only its `forward`.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from loratrain import fused
from loratrain.layers.context import Context
from loratrain.layers.deferred import Deferred, Project
from loratrain.layers.rope import Rope
from loratrain.layers.tiling import has_forward_of
from loratrain.lora import Linear

FP32_BYTES = 4


@dataclass(frozen=True)
class Setup:
    """How a run is computed, as far as that decides a layer's memory."""

    value_bytes: int  # of one activation
    rank: int  # of the adapters
    has_dropout: bool
    fused: bool  # the linear layers go through fused.project
    attention: str
    kernels: Collection[str]
    longest_row: int
    expert_rank: int = 0  # of each expert's adapters
    device: str = "cpu"  # its type
    fast: bool = True  # not --speed.no-fused. If all weights are trained, this holds and `fused` doesn't
    context_parallel: int = field(default=1, kw_only=True)  # tokens and keys are then a rank's share of a pass's
    has_dora: bool = field(default=False, kw_only=True)


@dataclass
class Memory:
    """A layer's bytes in a training pass."""

    kept: int  # for each token, from forward until backward
    working: int = 0  # for each token, for a moment
    working_fixed: int = 0  # whatever the tokens, at that same moment
    # A shared prefix gives a pass more keys than tokens.
    kept_per_key: int = 0
    working_per_key: int = 0
    shares_keys: bool = True  # a long shared prefix is not copied for each row that sees it
    tokens_at_a_time: int = 1  # that `working_fixed` is for. A shorter pass takes only its share

    def working_for(self, tokens: float) -> float:
        return tokens * self.working + self.working_fixed * min(1, tokens / self.tokens_at_a_time)


class Sublayer(nn.Module):
    """From the normed residual stream, as a `Deferred` [T, width], to what is added to that stream."""

    # The methods that treat each token alone, so that one compilation of them serves any packing of rows.
    token_wise: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        self.project: Project = fused.project

    def linears(self) -> list[Linear]:
        """In the order of use. The last writes to the residual stream."""
        return [module for module in self.modules() if isinstance(module, Linear)]

    def configure(self, fast: bool, norm: nn.Module) -> None:
        """With a layer that fused.project doesn't know, or a base weight that is trained, takes the reference."""
        fuses = fast and all(_can_fuse(layer) for layer in [norm, *self.linears()])
        self.project = fused.project if fuses else fused.project_reference

    def weight_count(self) -> int:
        return sum(layer.in_features * layer.out_features for layer in self.linears())

    def active_weight_count(self) -> int:
        """Those that one token is multiplied with."""
        return self.weight_count()

    def memory(self, setup: Setup) -> Memory:
        """As if autograd kept each linear layer's input and output."""
        values = sum(layer.in_features + layer.out_features for layer in self.linears())
        return Memory(kept=values * setup.value_bytes, working=values * setup.value_bytes)

    def kept_by_linears(self, setup: Setup) -> int:
        """For each token. fused.project keeps only the adapters' small products, and their dropout masks."""
        inputs = sum(layer.in_features for layer in self.linears())
        values = setup.rank * len(self.linears())
        if not setup.fused:
            values += inputs
        if setup.has_dora:  # the outputs before they are rescaled, for the magnitudes' gradients
            values += sum(layer.out_features for layer in self.linears())
        return values * setup.value_bytes + (inputs if setup.has_dropout else 0)


class Mixer(Sublayer):
    """The half through which tokens see each other. Nothing may cross from one document to the next.

    It works in three steps, of which only `mix` sees other tokens. One with a `forward` of its own is never tiled.
    """

    rope: Rope | None = None  # what the angles that it gets are made from
    window = 0  # how many keys a query sees; 0 for all
    keeps_cache = False  # in decoding. Without, each row is read again for every new token

    def forward(self, x: Deferred, angles: Tensor | None, attend: Callable[..., Tensor], keep: Tensor | None) -> Tensor:
        """Block.forward says what the arguments are."""
        mixed = self.mix(attend, *self.project_inputs(x, angles))
        return self.output(*(select(part, keep) for part in mixed))

    def project_inputs(self, x: Deferred, angles: Tensor | None) -> tuple[Tensor, ...]:
        """What `mix` takes after `attend`, each [T, ...]."""
        raise NotImplementedError

    def mix(self, attend: Callable[..., Tensor], *inputs: Any, **more: Any) -> Sequence[Tensor]:
        """What `output` takes, each [T, ...]."""
        return [attend(*inputs)]

    def output(self, *mixed: Any, **more: Any) -> Tensor:
        raise NotImplementedError

    def can_tile(self) -> bool:
        """Tiles call the three steps, so they would skip another forward, and any hook around it."""
        return has_forward_of(Mixer, self) and not (self._forward_pre_hooks or self._forward_hooks)

    def mixed_values(self) -> int:
        """For each token, in what `mix` returns."""
        return self.linears()[-1].in_features

    def memory_under_tiles(self, setup: Setup) -> Memory:
        """The part of `memory` that stays as long as the pass: the block's input, and all that `mix` holds."""
        memory = self.memory(setup)
        memory.kept -= self.kept_by_linears(setup)
        memory.working += self.linears()[-1].out_features * setup.value_bytes  # the residual stream's gradient
        return memory

    def bind(self, context: Context, layer: int) -> Callable[..., Tensor]:
        """`attend` for this pass: the function that mixes tokens, within the batch's documents."""
        raise NotImplementedError

    def can_share_prefix(self, max_length: int) -> bool:
        """Whether a document can have its first tokens in another, as Documents.key_index describes."""
        return False

    def can_cache_prefix(self) -> bool:
        """Whether prompts may share one in decoding too: `KeyValueCache.attend` knows how such a pass is laid out."""
        return False

    def can_split(self) -> bool:
        """Whether it works on a rank's share of a row: it must see other tokens only through `Context.attention`."""
        return False

    def cache_is_valid(self, lengths: Collection[int]) -> bool:
        """Whether what it has cached still holds, now that rows have grown by a token to these lengths."""
        return self.keeps_cache

    def can_be_replayed(self) -> bool:
        """By a CUDA graph, under flash attention: False declines one. Otherwise its recordings' check decides."""
        return True

    def cached_values(self) -> int:
        """For each token, in decoding."""
        return 0

    def state_bytes(self, value_bytes: int) -> int:
        """For each row in decoding, however long it is."""
        return 0

    def flops_per_key(self) -> int:
        """Forward and backward, for each key that a query sees."""
        return 0


def _can_fuse(layer: Any) -> bool:
    """A module that a plugin has put in may not know the question."""
    return hasattr(layer, "can_fuse") and layer.can_fuse()


def select(x: Tensor, keep: Tensor | None) -> Tensor:
    """The rows of x at `keep`, or all."""
    return x if keep is None else x.index_select(0, keep)
