"""With FUSIONBACKEND=1, sends a script's `torch.compile` calls here. `import torch` runs this."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

VARIABLE = "FUSIONBACKEND"


def activate() -> None:
    if os.environ.get(VARIABLE, "").strip():
        torch: Any = sys.modules["torch"]
        torch.compile = _redirecting(torch.compile)


def torchs_own_compile() -> Callable[..., Any]:
    compile = sys.modules["torch"].compile
    return getattr(compile, "without_fusionbackend", compile)


def _redirecting(compile: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile)
    def redirected(model: Any = None, **settings: Any) -> Any:
        from fusionbackend import options

        if options.is_switched_on(VARIABLE) and _is_for_inductor(model, settings.get("backend")):
            _announce()
            # Inductor's own options mean nothing here. Torch itself takes the guard filter.
            given = settings.get("options") or {}
            kept = {key: given[key] for key in given if options.is_switch(key) or key == "guard_filter_fn"}
            settings |= {"backend": "fusionbackend", "options": kept or None}
        return compile(model, **settings)

    vars(redirected)["without_fusionbackend"] = compile
    return redirected


def _is_for_inductor(model: Any, backend: Any) -> bool:
    if backend is None:
        backend = getattr(sys.modules["torch"].compiler, "get_default_backend", lambda: "inductor")()
    # Whoever compiles flex attention by itself has chosen Inductor's template, and may have tuned it.
    is_flex = str(getattr(model, "__module__", "")).startswith("torch.nn.attention")
    return backend == "inductor" and not is_flex


@functools.cache
def _announce() -> None:
    print(
        f"fusionbackend is active: {VARIABLE} sends torch.compile to it instead of Inductor", file=sys.stderr
    )
