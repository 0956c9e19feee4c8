"""A checkpoint's tokenizer, under tokenizers 1.x or 0.23 (which the transformers library requires)."""

from collections.abc import Callable
from typing import Any

from kshot_jax.backbones.checkpoint import Checkpoint

VOCABULARY_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"


def load_tokenizer(checkpoint: Checkpoint, length: int) -> Callable[[str], list[int]]:
    """Return a function from a text to exactly `length` token ids, truncated or padded on the right."""
    import tokenizers

    path = checkpoint.fetch_file(VOCABULARY_FILE)
    with checkpoint.wrap_parse_errors():
        pad_token = checkpoint.read_json(TOKENIZER_CONFIG_FILE)["pad_token"]
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))  # Its interface depends on the version.
        except Exception as error:  # Version 0.23 raises the base class.
            raise ValueError(f"{VOCABULARY_FILE}: {error}") from error
        if tokenizers.__version__.startswith("0."):
            tokenizer.no_padding()
            tokenizer.enable_truncation(length)
        else:
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(length)
            tokenizer = tokenizer.compile()
        pad_id = int(tokenizer.token_to_id(pad_token if isinstance(pad_token, str) else pad_token["content"]))

    def tokenize(text: str) -> list[int]:
        token_ids = tokenizer.encode(text).ids
        return token_ids + [pad_id] * (length - len(token_ids))

    return tokenize
