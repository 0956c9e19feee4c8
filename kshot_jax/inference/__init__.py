"""Inference methods, which depend only on a log-density."""

from kshot_jax.errors import InputError
from kshot_jax.inference.advi import Advi
from kshot_jax.inference.map import Adam, Map
from kshot_jax.inference.method import Method
from kshot_jax.inference.nuts import Nuts

METHODS: dict[str, Method] = {
    "map": Map(),
    "adam": Adam(),
    "nuts": Nuts(),
    "advi": Advi(),
    "advi-fullrank": Advi(full_rank=True),
}


def find_method(inference: str | Method) -> Method:
    """Resolve a method's name to its default settings; return a settings object unchanged."""
    if isinstance(inference, Method):
        return inference
    if not isinstance(inference, str) or inference not in METHODS:
        raise InputError(
            f"Unknown inference {inference!r}; choose from {', '.join(METHODS)}, or pass a settings object."
        )
    return METHODS[inference]
