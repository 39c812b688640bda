"""A run that has ended is started again, with settings that would have given another result."""

from pathlib import Path
from typing import Any

from loratrain.checkpoint.identity import another_run
from loratrain.config_keys import differences, dotted
from loratrain.plugins import HOOKS, Plugin, Run, _finding, _overrides
from loratrain.plugins.score import Score
from loratrain.plugins.stores._store import Store
from loratrain.prepare import objects
from loratrain.redaction import safe_settings

SETTINGS = {"max_steps", "epochs", "eval_every", "precision", "task"}  # the identity has only a task's class name
BUILT_INS = {"score", "early_stop", "diloco", "transformers"}  # the others show, store or export what is there


def check_settings(run: Run, before: dict[str, Any]) -> None:
    """A person reads a notice. A program would take the old result for that of its new settings, so a call fails."""
    now = run.config.saved()
    changes = "; ".join(_changes(run, safe_settings(before), now))
    if changes and run.is_a_call:
        raise another_run(run.folder, f"a run that has ended, with other settings: {changes}")
    if changes:
        run.log(f"notice: the run has ended with other settings, and is not trained or validated again: {changes}.")
    if objects.REFERENCE.search(str(now)):
        run.log("notice: objects are compared without the models, files and changing state that they read.")


def _changes(run: Run, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    idle = _finding.built_in(Plugin).keys() - BUILT_INS
    idle |= {name for name, plugin in run.config.sections(Plugin).items() if _only_passes_on(plugin)}
    earlier = _plugins_in(before, idle)
    present = _plugins_in(now, idle)

    changed = differences(dotted(before), dotted(now))
    changes = [text for key, text in changed.items() if key in SETTINGS or key.partition(".")[0] in present]
    changes += [f"the plugin {name} is left out" for name in earlier if name not in present]
    for name, plugin in present.items():
        if name not in earlier:
            changes.append(f"the plugin {name} is new")
        elif objects.is_reference(plugin) and plugin != earlier[name]:
            changes.append(f"the plugin {name} has other code or values")
    return changes


def _only_passes_on(plugin: Plugin) -> bool:
    """A store, or a file that registers an export format: both may be added to a run that has ended."""
    has_hooks = any(_overrides(plugin, hook) for hook in HOOKS)
    return isinstance(plugin, Store) or not (has_hooks or isinstance(plugin, Score))  # the loop calls that one itself


def _plugins_in(settings: dict[str, Any], but: set[str]) -> dict[str, str]:
    """As they were named, by their section."""
    named = [plugin for plugin in settings.get("plugins") or () if plugin not in (settings["without"] or ())]
    by_section = {Path(plugin).stem.replace("-", "_"): plugin for plugin in named}
    return {name: plugin for name, plugin in by_section.items() if name not in but}
