"""What the user is told of a mixture: each source's share, and how often its rows come up."""

import math
from typing import Any

import numpy as np

from loratrain.config import Config
from loratrain.prepare.rows import Rows

TITLE = "Mixture"


def figures(config: Config, train: Rows) -> dict[str, dict[str, Any]]:
    """By source. A repeat is a draw for each of its rows, so below 1 some are never drawn. A stream's are not known."""
    if not train.mixture:
        return {}
    sources = train.by_source()
    shares = dict(zip(sources, map(float, train.mixture.shares), strict=True))
    tokens = {name: shares[name] * float(rows.lengths().mean()) for name, rows in sources.items()}
    in_epoch = train.mixture.counts(train.epoch_length())
    in_run = train.mixture.counts(batches_in_run(config, train) * config.batch_size)
    is_known = not config.data.stream
    return {
        name: {
            "share": shares[name],
            "token_share": tokens[name] / sum(tokens.values()),
            "rows": len(rows) if is_known else None,
            "repeats_per_epoch": in_epoch[source] / len(rows) if is_known else None,
            "repeats_in_run": in_run[source] / len(rows) if is_known else None,
            "never_drawn": max(0, len(rows) - in_run[source]) if is_known else None,
        }
        for source, (name, rows) in enumerate(sources.items())
    }


def batches_in_run(config: Config, train: Rows) -> int:
    if config.max_steps:
        steps_per_batch: int = config.objective.steps_per_batch
        return math.ceil(config.max_steps / steps_per_batch)
    return max(1, math.ceil(round(config.epochs * math.ceil(train.epoch_length() / config.batch_size), 6)))


def describe(config: Config, train: Rows) -> str:
    """One entry of the report, with a table."""
    sources = figures(config, train)
    unit = "blocks" if config.objective.joins_rows else "rows"
    width = max(map(len, ["source", *sources]))
    header = f"{'source':{width}}{'share':>8}{'of tokens':>11}"
    lines = [f"{name:{width}}{source['share']:8.1%}{source['token_share']:11.1%}" for name, source in sources.items()]
    if config.data.stream:
        opening = f"{TITLE}: a source starts again when it ends. The run says at its end how often each did."
        return "\n  ".join([opening, header, *lines])

    opening = (
        f"{TITLE}: an epoch draws {train.epoch_length():,} {unit}, by when each has come up. "
        f"The run draws {batches_in_run(config, train):,} batch(es) of {config.batch_size:,}."
    )
    header += f"{unit:>12}{'repeats an epoch':>18}{'in the run':>12}{'never drawn':>13}"
    columns = "{rows:12,}{repeats_per_epoch:18,.2f}{repeats_in_run:12,.2f}{never_drawn:13,}"
    lines = [line + columns.format(**source) for line, source in zip(lines, sources.values(), strict=True)]
    return "\n  ".join([opening, header, *lines])


def overlap_notices(train: Rows) -> list[str]:
    digests = np.concatenate([np.unique(rows.digests()) for rows in train.by_source().values()])
    _, sources_with_it = np.unique(digests, return_counts=True)
    count = int((sources_with_it > 1).sum())
    return [f"notice: {count:,} training row(s) are in more than one source, and are drawn for each."] if count else []
