"""bitsandbytes, imported so that it says nothing and fetches nothing. Import it from here, and only where it is used.

Its notices are about layers and products of its own, which we never call, and about which of its libraries it chose.
"""

import logging
import sys
import warnings

from loratrain import InputError

logging.getLogger("bitsandbytes").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module=r"bitsandbytes(\.|$)")

# On a CPU with bf16, it has the `kernels` package download a 4-bit product from the Hub and run it.
_kernels = sys.modules.get("kernels")
sys.modules["kernels"] = None  # type: ignore[assignment]  # an import of it now fails
try:
    from bitsandbytes import cextension, functional
finally:
    del sys.modules["kernels"]
    if _kernels:
        sys.modules["kernels"] = _kernels

__all__ = ["functional", "require_its_library"]


def require_its_library() -> None:
    """For a run on a card, where it can do nothing without. It only logs that, and fails at its first use."""
    if isinstance(cextension.lib, cextension.ErrorHandlerMockBNBNativeLibrary):
        raise InputError(
            f"bitsandbytes cannot load its library for this card: {cextension.lib.error_msg}. Run `python -m "
            "bitsandbytes` for the remedy, or use --quant.type none or int8 with --optim.type adamw."
        )
