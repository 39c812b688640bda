"""Holds rows out: seeded, stratified, and with identical rows kept together."""

import numpy as np

from loratrain import InputError
from loratrain.config import Split
from loratrain.prepare.shards import Shards


def strata_of(shards: Shards, split: Split) -> np.ndarray:
    """A number for each row's stratum."""
    values, codes = shards.categories("stratum")
    if not split.bins:
        return codes
    try:
        numbers = np.array([float(value) for value in values])[codes]
    except ValueError as error:
        raise InputError(f"--split.bins needs numbers in {split.stratify} ({error}). Leave it out.") from None
    edges = np.quantile(numbers, np.arange(1, split.bins) / split.bins)
    # A value that many rows share may be an edge, and then gets a bin of its own.
    tied = np.isin(numbers, edges) & (np.bincount(codes)[codes] > len(codes) / split.bins)
    bins: np.ndarray = 2 * np.searchsorted(edges, numbers) + tied
    return bins


def hold_out(
    order: np.ndarray, count: int, digests: np.ndarray, strata: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Of the rows in `order`: those that stay, and about `count` that are taken from its end."""
    if not count:
        return order, order[:0]
    _, first, group_of, sizes = np.unique(digests[order], return_index=True, return_inverse=True, return_counts=True)
    groups = np.argsort(-first)  # of identical rows, from the end of the order
    if strata is not None:
        # Each group's place within its stratum, from 0 to 1: taking the lowest takes from all in proportion.
        kinds = strata[order[first[groups]]]
        by_kind, totals = np.argsort(kinds, kind="stable"), np.bincount(kinds, sizes[groups])
        size, kind = sizes[groups][by_kind], kinds[by_kind]
        place = np.empty(len(groups))
        place[by_kind] = (np.cumsum(size) - size / 2 - (np.cumsum(totals) - totals)[kind]) / totals[kind]
        groups = groups[np.argsort(place, kind="stable")]
    groups = groups[sizes[groups] <= max(count, sizes.min())][: len(sizes) - 1]  # something must stay
    taken = np.zeros(len(sizes), bool)
    if len(groups):
        taken[groups[: 1 + np.abs(np.cumsum(sizes[groups]) - count).argmin()]] = True
    return order[~taken[group_of]], order[taken[group_of]]
