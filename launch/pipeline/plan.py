"""`loratrain pipeline --dry-run`: where it would train, and the most that it can cost."""

import math

from loratrain import InputError
from loratrain.launch.pipeline.credentials import check_credentials
from loratrain.launch.pipeline.machines import hours_allowed, hours_left, say
from loratrain.launch.pipeline.manifest import Compute, Manifest
from loratrain.launch.pipeline.state import State
from loratrain.launch.providers import Fault, Unavailable


def show_plan(manifest: Manifest) -> None:
    state = State.read(manifest.folder()) or State(manifest.folder(), manifest.name)
    say(f"\nThe plan for {manifest.name}, in {manifest.folder()}:")
    rates = []
    costs = []
    for number, name in enumerate(manifest.providers(), 1):
        hourly, cost = _show_provider(manifest, state, number, name)
        rates.append(hourly)
        costs.append(cost)
    say(f"  Then {', '.join(_steps_after_training(manifest))}.")

    most = min(sum(costs), _most_under_caps(manifest.compute, state, max(rates, default=0.0)))
    if most < math.inf:
        say(f"It can cost at most ${max(0, most):.2f}.")
    else:
        say("Its cost has no known bound. Set compute.max_dollars.")


def _show_provider(manifest: Manifest, state: State, number: int, name: str) -> tuple[float, float]:
    """Returns its dollars an hour, and the most that it can cost. Either may be infinite."""
    provider = manifest.providers()[name]
    try:
        provider.check()
        hourly = provider.hourly()
        hours = max(0, hours_allowed(manifest, state, name, hourly))
        cost = _cost(hourly, hours)
        limit = f"at most {hours:.3g} h and ${cost:.2f}" if hours < math.inf else "no time limit"
        say(f"  {number}. Train on {name}: ${hourly:.2f} an hour, {limit}.")
        try:
            check_credentials(manifest, provider, 3600 * hours)
        except Unavailable as error:
            say(f"     It would be passed over: {error}.")
    except (InputError, Unavailable, Fault) as error:
        say(f"  {number}. Train on {name}, whose price is not known: {str(error).rstrip('.')}.")
        return math.inf, provider.max_dollars or math.inf
    return hourly, cost


def _steps_after_training(manifest: Manifest) -> list[str]:
    what = "adapter and the full" if manifest.output.what == "both" else manifest.output.what
    steps = [f"store the {what} model in {manifest.shelf.plugin}"]
    if manifest.output.test:
        steps.append("test it")
    if manifest.output.gate:
        steps.append(f"require {' and '.join(manifest.output.gate)}")
    if manifest.is_tagged:
        steps.append(f"tag {manifest.name}")
    if manifest.tag.push:
        steps.append("push")
    return steps


def _most_under_caps(compute: Compute, state: State, highest_rate: float) -> float:
    """The dollars that the caps over all providers leave."""
    _, dollars_spent = state.spent()
    by_time = _cost(highest_rate, hours_left(compute, state.spent(), hourly=0))
    return min(by_time, (compute.max_dollars or math.inf) - dollars_spent)


def _cost(hourly: float, hours: float) -> float:
    """A free machine costs nothing, even for ever."""
    return hourly * hours if hourly else 0.0
