"""Which way a metric is better, going by its name."""

import re

from loratrain.prepare.mixture import without_source

LOWER_IS_BETTER = re.compile(
    r"loss|perplexity|cross_entropy|error|rmse|mae|mse|(grad|weight)_norm|(^|_)(kl|ppl|nll|wer|cer)$"
)
CUT_OFF = "answers_cut_off"  # the share of sampled answers that did not end
JSON_FIELD = "json_field_"  # before a field's name: its accuracy, even if the field is called error


def lower_is_better(metric: str) -> bool:
    metric = without_source(metric)
    if JSON_FIELD in metric:
        return False
    return metric.endswith(CUT_OFF) or bool(LOWER_IS_BETTER.search(metric))
