"""Causal self-attention with grouped keys, over packed documents.

A variant is a subclass in a file of its own. It overrides a step: `make_input_layers` with `input_layers`,
`project_heads`, `normalise`, `bind`, or one of a Mixer's three.
"""

import functools
from collections.abc import Callable, Collection, Sequence

from torch import Tensor, nn

from loratrain import fused
from loratrain.fused.attention import Attend, attend_packed
from loratrain.fused.flash import LARGEST_HEAD, LONG_PASS, flash_takes, head_groups
from loratrain.fused.launching import KernelSizes, UsesKernels
from loratrain.fused.sdpa import WIDEST_MASK
from loratrain.layers.context import Context
from loratrain.layers.deferred import Deferred
from loratrain.layers.norms import NoNorm, Norm, kept_by_norm
from loratrain.layers.rope import Rope, apply_rope
from loratrain.layers.sublayer import FP32_BYTES, Memory, Mixer, Setup
from loratrain.lora import Linear

MakeLinear = Callable[[int], Linear]  # from the residual stream to so many heads


class Attention(Mixer, UsesKernels):
    token_wise = ("project_inputs", "output")
    keeps_cache = True

    def __init__(
        self,
        *,
        width: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        rope: Rope | None,
        window: int = 0,  # how many keys a query sees; 0 for all
        score_gain: float = 1.0,  # on top of 1 / sqrt(D)
        q_norm: Norm | None = None,  # of each head
        k_norm: Norm | None = None,
        out_norm: Norm | None = None,  # of what is added to the residual stream
        qkv_bias: bool = False,
        out_bias: bool = False,
        joined: bool = False,  # q, k and v are stored as one layer
        transposed: bool = False,  # weights are stored [in, out]
    ) -> None:
        super().__init__()
        self.width = width
        self.heads = heads
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.rope = rope
        self.window = window
        self.score_gain = score_gain
        self.joined = joined
        self.rotate = fused.rotate
        self.triton_rope = False

        self.q_norm = q_norm or NoNorm()
        self.k_norm = k_norm or NoNorm()
        self.out_norm = out_norm or NoNorm()
        self.make_input_layers(lambda count: Linear(width, count * head_size, qkv_bias, transposed))
        self.out = Linear(heads * head_size, width, out_bias, transposed)

    def make_input_layers(self, linear: MakeLinear) -> None:
        if self.joined:
            self.qkv = linear(self.heads + 2 * self.kv_heads)
        else:
            self.q = linear(self.heads)
            self.k = linear(self.kv_heads)
            self.v = linear(self.kv_heads)

    def project_inputs(self, x: Deferred, angles: Tensor | None) -> tuple[Tensor, ...]:
        """q [T, heads, D], and k and v [T, kv_heads, D]."""
        q, k, v = self.project_heads(x)
        return self.prepare(q, k, v, angles)

    def project_heads(self, x: Deferred) -> Sequence[Tensor]:
        """What the input layers give, each as [T, some heads, D]."""
        outputs = x.through(self.input_layers(), self.project)
        by_head = [output.unflatten(1, (-1, self.head_size)) for output in outputs]
        if self.joined:
            by_head = list(by_head[0].split([self.heads, self.kv_heads, self.kv_heads], dim=1))
        return by_head

    def prepare(self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """All that comes between the projections and attention itself."""
        q, k, v = self.normalise(q, k, v)
        q, k = self.apply_rope(q, k, angles)
        if self.score_gain != 1:
            q = q * self.score_gain
        return q, k, v

    def normalise(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.q_norm(q), self.k_norm(k), v

    def apply_rope(self, q: Tensor, k: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor]:
        if angles is None:
            return q, k
        if self.triton_rope:
            return fused.triton_rotate(q, k, *angles.unbind(1))
        return apply_rope(q, angles, self.rotate), apply_rope(k, angles, self.rotate)

    def mix(self, attend: Attend, *heads: Tensor) -> Sequence[Tensor]:
        return [attend(*heads).flatten(1)]  # [T, heads * D]

    def output(self, attended: Tensor) -> Tensor:
        (projected,) = self.project([self.out], fused.identity, attended)
        normed: Tensor = self.out_norm(projected)
        return normed

    def kernel(self, context: Context) -> Attend:
        return context.attention(self.window, flash_takes(self.head_size))

    def bind(self, context: Context, layer: int) -> Attend:
        cache, batch = context.cache, context.batch
        if cache is None:
            return functools.partial(attend_packed, self.kernel(context), batch.documents)
        if layer not in cache.layers:  # whole prompts
            return functools.partial(cache.attend, layer, batch, self.window, self.kernel(context))
        attend = context.shared((cache, self.window), lambda: cache.next_token(batch, self.window))
        return functools.partial(attend, layer)

    # --- What it says of itself ---

    def input_layers(self) -> list[Linear]:
        return [self.qkv] if self.joined else [self.q, self.k, self.v]

    def linears(self) -> list[Linear]:
        return [*self.input_layers(), self.out]

    def configure(self, fast: bool, norm: nn.Module) -> None:
        super().configure(fast, norm)
        self.rotate = fused.rotate if fast else fused.rotate_reference

    def kernels_wanted(self) -> KernelSizes:
        sizes = {"heads": self.heads, "kv_heads": self.kv_heads, "head_size": self.head_size}
        if self.rope is None:
            return {"flash": sizes}
        return {"flash": sizes, "rope": sizes | {"rotary_size": self.rope.size}}

    def use_kernels(self, names: Collection[str]) -> None:
        self.triton_rope = "rope" in names

    def can_share_prefix(self, max_length: int) -> bool:
        """Under LongRoPE, a row's own length decides how its first tokens are rotated."""
        return not (self.rope and self.rope.long and max_length > self.rope.long_after)

    def can_cache_prefix(self) -> bool:
        return type(self).bind is Attention.bind

    def can_split(self) -> bool:
        """A subclass that binds a pass in its own way has to say so itself."""
        return type(self).bind is Attention.bind and type(self).kernel is Attention.kernel

    def cache_is_valid(self, lengths: Collection[int]) -> bool:
        return not (self.rope and self.rope.long and self.rope.long_after + 1 in lengths)

    def can_be_replayed(self) -> bool:
        return flash_takes(self.head_size)

    def cached_values(self) -> int:
        return 2 * self.kv_heads * self.head_size

    def flops_per_key(self) -> int:
        return 12 * self.heads * self.head_size

    def memory_under_tiles(self, setup: Setup) -> Memory:
        memory = super().memory_under_tiles(setup)
        query = self.heads * self.head_size
        key = self.kv_heads * self.head_size
        memory.kept -= query * kept_by_norm(self.q_norm, setup) + key * kept_by_norm(self.k_norm, setup)
        memory.kept -= self.width * kept_by_norm(self.out_norm, setup)
        memory.working -= (query + 2 * self.width) * setup.value_bytes  # those are the projections'
        return memory

    def kind(self, setup: Setup) -> str:
        """Of attention. Where flash attention can't take this layer's heads, sdpa does, as in Context.attention."""
        return "sdpa" if setup.attention == "flash" and not flash_takes(self.head_size) else setup.attention

    def memory(self, setup: Setup) -> Memory:
        value = setup.value_bytes
        query = self.heads * self.head_size
        key = self.kv_heads * self.head_size

        kept = (self.width + query + 2 * key + query) * value  # the input, q, k, v and the output
        kept += self.heads * FP32_BYTES  # the softmax's denominators
        kept += self.kept_by_linears(setup)
        for norm, values in ((self.q_norm, query), (self.k_norm, key), (self.out_norm, self.width)):
            kept += values * kept_by_norm(norm, setup)
        memory = Memory(
            kept=kept,
            working=query * FP32_BYTES + (3 * query + 2 * self.width) * value,  # q's gradient is summed in fp32
            working_per_key=(4 * key + 2 * query) * value,  # k, v and their gradients, and those for each head
        )
        if self.kind(setup) in ("sdpa", "eager"):  # they work by document, with k and v repeated for each head
            memory.kept += query * value
            memory.kept_per_key = 2 * query * value
            # For large heads, the kernel sums the gradients of k and v in fp32.
            memory.working_per_key += 2 * query * (FP32_BYTES if self.head_size > LARGEST_HEAD else value)
            memory.shares_keys = False
        if self.kind(setup) == "eager":  # it keeps the weights, also as rounded, and backward makes their gradients
            scores = self.heads * setup.longest_row
            memory.kept += scores * (FP32_BYTES + (value if value < FP32_BYTES else 0))
            memory.working += 2 * scores * FP32_BYTES
        elif self.kind(setup) == "flash":
            memory.shares_keys = not 0 < self.window < setup.longest_row
            # In groups of heads, with their copies, backward needs less; but a shorter pass is still taken whole.
            own_tokens = setup.longest_row / setup.context_parallel
            saved = 1 - min(1, max(2 / head_groups(self.kv_heads), LONG_PASS / own_tokens))
            memory.working -= int(saved * query * FP32_BYTES)
            memory.working_per_key -= int(saved * 2 * query * value)
        if setup.context_parallel > 1:
            self._add_gathered(memory, setup)
        return memory

    def _add_gathered(self, memory: Memory, setup: Setup) -> None:
        """Of a split row: the keys in reach of a rank's two chunks, and their gradients. No layer keeps them."""
        ranks = setup.context_parallel
        reach = ranks + 0.5  # keys for each of the rank's own tokens
        if self.window:
            reach = min(reach, 1 + 2 * ranks * self.window / setup.longest_row)
        kind = self.kind(setup)
        if kind == "tiled" or (kind == "sdpa" and setup.longest_row > WIDEST_MASK):  # it reads them in place
            value = setup.value_bytes
            per_value = value + FP32_BYTES + (value if value < FP32_BYTES else 0)  # gradients are summed, then rounded
            memory.working += int(reach * 2 * self.kv_heads * self.head_size * per_value)
        else:  # each chunk also gets a copy of its document's context
            per_key = memory.working_per_key + memory.kept_per_key
            memory.working_per_key = 2 * ranks * per_key
            memory.working += int(reach * per_key) - memory.working_per_key
            memory.shares_keys = False
        memory.kept_per_key = 0
