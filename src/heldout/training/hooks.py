"""Keeps a module's results right when a subclass overrides a hook and does not call `super()`.

Lightning's own hooks are empty, so overrides rarely call `super()`. `LanguageModule`'s hooks do
necessary work, so each one marked `@always_runs` runs after an override that did not call it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Hook = TypeVar("Hook", bound=Callable[..., None])


def always_runs(hook: Hook) -> Hook:
    """Mark a hook of the base class that has to run even if an override does not call it."""

    @functools.wraps(hook)
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        self._hooks_that_ran.add(hook.__name__)
        hook(self, *args, **kwargs)

    vars(noting)["always_runs"] = True
    return cast(Hook, noting)


def keep_base_hooks(subclass: type, base: type) -> None:
    """Wrap each override of a marked hook, so that the base hook runs after it if it has not."""
    for name, base_hook in vars(base).items():
        if hasattr(base_hook, "always_runs"):
            override = getattr(subclass, name)
            if not hasattr(override, "always_runs"):
                setattr(subclass, name, _followed_by(override, base_hook))


def _followed_by(override: Callable[..., Any], base_hook: Callable[..., None]) -> Any:
    @functools.wraps(override)
    def both(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._hooks_that_ran.discard(base_hook.__name__)
        result = override(self, *args, **kwargs)
        if base_hook.__name__ not in self._hooks_that_ran:
            base_hook(self, *args, **kwargs)
        return result

    vars(both)["always_runs"] = True
    return both
