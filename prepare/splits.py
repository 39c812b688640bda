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
    # The bins get the even numbers. An edge that many rows share gets a bin of its own, with the odd one between.
    is_common = np.bincount(codes)[codes] > len(codes) / split.bins
    bins: np.ndarray = 2 * np.searchsorted(edges, numbers)
    bins[np.isin(numbers, edges) & is_common] += 1
    return bins


def hold_out(
    order: np.ndarray, count: int, digests: np.ndarray, strata: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Of the rows in `order`: those that stay, and about `count` that are taken from its end."""
    if not count:
        return order, order[:0]
    # Identical rows form a group, which is taken whole or not at all.
    _, first, group_of, sizes = np.unique(digests[order], return_index=True, return_inverse=True, return_counts=True)
    groups = np.argsort(-first)  # from the end of the order
    if strata is not None:
        places = _places_in_strata(strata[order[first[groups]]], sizes[groups])
        groups = groups[np.argsort(places, kind="stable")]
    groups = groups[sizes[groups] <= max(count, sizes.min())]  # a larger one would overshoot alone
    groups = groups[: len(sizes) - 1]  # something must stay

    is_taken = np.zeros(len(sizes), bool)
    if len(groups):
        nearest = np.abs(np.cumsum(sizes[groups]) - count).argmin()
        is_taken[groups[: nearest + 1]] = True
    return order[~is_taken[group_of]], order[is_taken[group_of]]


def _places_in_strata(strata: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each group's place within its stratum, from 0 to 1: taking the lowest takes from all strata in proportion."""
    totals = np.bincount(strata, weights=sizes)  # rows by stratum
    starts = np.cumsum(totals) - totals
    by_stratum = np.argsort(strata, kind="stable")
    stratum = strata[by_stratum]
    middles = np.cumsum(sizes[by_stratum]) - sizes[by_stratum] / 2  # in rows, with the strata laid end to end
    places = np.empty(len(strata))
    places[by_stratum] = (middles - starts[stratum]) / totals[stratum]
    return places
