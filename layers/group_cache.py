"""A cache for groups of answers to the same prompts, which holds and reads each prompt's keys once.

Shapes as in cache.py, and P prompts with at most G rows each.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from loratrain.batch import Batch
from loratrain.fused.products import fp32_scores
from loratrain.layers.cache import KeyValueCache, attention_weights, is_seen


class GroupCache(KeyValueCache):
    """`layers` holds only what each row has after its prompt, with room for `length` tokens."""

    def __init__(
        self, read: KeyValueCache, prompt_lengths: list[int], prompt_of: list[int], length: int, device: torch.device
    ) -> None:
        """`read` has a row for each prompt, and is as long as the longest. `prompt_of` says which a row continues."""
        super().__init__(length)
        self.device = device
        self.prompts = read.layers  # each [2, P, kv_heads, longest prompt, D]
        self.prompt_lengths = prompt_lengths
        self.prompt_of = prompt_of
        for layer, cached in self.prompts.items():
            _, _, kv_heads, _, size = cached.shape
            self.layers[layer] = cached.new_zeros(2, len(prompt_of), kv_heads, length, size)
        self.states = read.states
        self._select_states(prompt_of)
        self._lay_out_groups()

    def _lay_out_groups(self) -> None:
        groups: list[list[int]] = [[] for _ in self.prompt_lengths]
        places = []
        for row, prompt in enumerate(self.prompt_of):
            places.append([prompt, len(groups[prompt]), self.prompt_lengths[prompt]])
            groups[prompt].append(row)
        size = max(map(len, groups))
        members = [group + [0] * (size - len(group)) for group in groups]  # row 0 fills up; that result is not read
        self.members = torch.tensor(members, device=self.device)  # [P, G]
        self.places = torch.tensor(places, device=self.device)  # [R, 3] its prompt, its place in G, the prompt's length

    def next_token(self, batch: Batch, window: int) -> Callable[..., Tensor]:
        starts = self.places[:, 2]
        lengths = zip(batch.documents.key_lengths, self.prompt_of, strict=True)
        own_keys = min(max(length - self.prompt_lengths[prompt] for length, prompt in lengths), self.length)
        own_positions = batch.positions - starts
        longest = max(self.prompt_lengths)
        in_prompt = is_seen(batch.positions, longest, window) & is_seen(starts - 1, longest, 0)
        seen = torch.cat([in_prompt, is_seen(own_positions, own_keys, window)], dim=-1)
        return functools.partial(self._attend_in_groups, batch.owners, own_positions, seen)

    def _attend_in_groups(
        self,
        rows: Tensor,
        own_positions: Tensor,
        seen: Tensor,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        self._write(layer, rows, own_positions, k, v)
        prompt_keys, prompt_values = self.prompts[layer].unbind()
        longest = prompt_keys.shape[2]
        keys, values = self.layers[layer][:, :, :, : seen.shape[-1] - longest].unbind()
        q = q.unflatten(1, (k.shape[1], -1))  # [R, kv_heads, H, D]

        scores = torch.cat([self._by_group(fp32_scores, q, prompt_keys), fp32_scores(q, keys)], dim=-1)
        weights = attention_weights(scores.mul_(q.shape[-1] ** -0.5), seen, sinks).to(v.dtype)
        from_prompt = self._by_group(torch.matmul, weights[..., :longest], prompt_values)
        return from_prompt.add_(weights[..., longest:] @ values).flatten(1, 2)

    def _by_group(self, product: Callable[[Tensor, Tensor], Tensor], x: Tensor, of_prompts: Tensor) -> Tensor:
        """Multiplies each row of x [R, kv_heads, H, n] with its prompt's matrix, in one product for a group."""
        grouped = x[self.members].transpose(1, 2).flatten(2, 3)  # [P, kv_heads, G * H, n]
        results: Tensor = product(grouped, of_prompts).unflatten(2, (-1, x.shape[2]))
        return results[self.places[:, 0], :, self.places[:, 1]]

    def keep_rows(self, rows: list[int]) -> None:
        super().keep_rows(rows)
        self.prompt_of = [self.prompt_of[row] for row in rows]
        kept = self.places[rows]
        self.places = self.places[: len(rows)].copy_(kept)
        self.members.zero_()
        self.members[kept[:, 0], kept[:, 1]] = torch.arange(len(rows), device=self.device)

    def extend(self, other: Self) -> None:
        """Also lets go of the prompts whose rows have all ended."""
        super().extend(other)
        in_use = sorted(set(self.prompt_of))
        self.prompt_of = [in_use.index(prompt) for prompt in self.prompt_of]
        self.prompt_of += [len(in_use) + prompt for prompt in other.prompt_of]
        self.prompt_lengths = [self.prompt_lengths[prompt] for prompt in in_use] + other.prompt_lengths
        longest = max(self.prompt_lengths)
        for layer, cached in self.prompts.items():
            parts = cached[:, in_use], other.prompts.pop(layer)
            self.prompts[layer] = torch.cat([F.pad(part, (0, 0, 0, longest - part.shape[3])) for part in parts], dim=1)
        self._lay_out_groups()
