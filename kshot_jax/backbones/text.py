"""Embeds class names, as they are written in directory names, in the space of the image features."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kshot_jax.array_ops import l2_normalize
from kshot_jax.backbones.backbone import Backbone
from kshot_jax.backbones.registry import DEFAULT_BACKBONE, load_backbone
from kshot_jax.errors import InputError
from kshot_jax.io.paths import PathLike

# A name's vector is the mean over these prompts, which `python benchmarks/domains.py prompts` selects.
PROMPT_TEMPLATES = ("this is a photo of {}.", "a photo of a {}.", "an image of {}")
# A prefix that only orders directories: "03 tea", "001.Albatross", "3) tea", "3 - tea", or a WordNet ID.
_ORDINAL_PREFIX = re.compile(r"(?:0\d+[\s._)-]+|\d+(?:[.)]|\s+-\s)\s*|n\d{8}[\s_-]+)(?=[^\W\d_])")
_NUMBER_PREFIX = re.compile(r"(\d+)[\s_-]+(?=[^\W\d_])")


def clean_name(name: str) -> str:
    """Normalize a name, so that `Green_Tea`, `green-tea`, `GreenTea` and `03 green tea` all become `green tea`."""
    text = unicodedata.normalize("NFKC", name).strip()
    if ordinal := _ORDINAL_PREFIX.match(text):
        text = text[ordinal.end() :]
    text = re.sub(r"[^\W\d_]+", lambda match: _split_camel_case(match[0]), text)
    text = re.sub(r"[_/\\]|(?<!\d)-|-(?!\d)", " ", text)  # A range such as 10-20 keeps its hyphen.
    return " ".join(text.lower().split()) or name


def _split_camel_case(word: str) -> str:
    """Split only after two lowercase letters, so that iPhone and McIntosh stay whole."""
    boundaries = [
        index
        for index in range(3, len(word) - 1)
        if word[index].isupper() and (word[index - 2 : index] + word[index + 1]).islower()
    ]
    return " ".join(word[start:end] for start, end in itertools.pairwise([0, *boundaries, len(word)]))


def clean_names(names: Sequence[str]) -> list[str]:
    """Normalize names. A leading number, as in `2 euro`, is removed only if the numbers enumerate the classes."""
    cleaned = [clean_name(name) for name in names]
    prefixes = [_NUMBER_PREFIX.match(text) for text in cleaned]
    numbers = sorted(int(prefix[1]) for prefix in prefixes if prefix)
    if len(names) > 1 and numbers in (list(range(len(names))), list(range(1, len(names) + 1))):
        unnumbered = [text[prefix.end() :] for text, prefix in zip(cleaned, prefixes, strict=True) if prefix]
        if len({text.removesuffix("s") for text in unnumbered}) == len(unnumbered):  # Not "1 star", "2 stars".
            return unnumbered
    return cleaned


def embed_names(
    names: Iterable[str] | Mapping[str, str | None], backbone: PathLike | Backbone = DEFAULT_BACKBONE
) -> np.ndarray:
    """Compute a unit vector for each class name, comparable with the rows of `embed`.

    Parameters
    ----------
    names : str, iterable of str, or mapping of str to str or None
        The class names. Separators, camel case and ordinal prefixes are normalized. A mapping gives each name an
        optional description.
    backbone : str or os.PathLike, optional
        A backbone with a text encoder: the default, or any SigLIP checkpoint.

    Returns
    -------
    numpy.ndarray
        Float32 unit vectors `[n, d]`, in the order of `names`.

    Raises
    ------
    InputError
        If there is no name, a name is empty or not a string, or the backbone has no text encoder.
    """
    names = [names] if isinstance(names, str) else names
    entries = list(names.items()) if isinstance(names, Mapping) else [(name, None) for name in names]
    if not entries:
        raise InputError("names must contain at least one class name, got none.")
    for name, description in entries:
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f"A class name must be a non-empty string, got {name!r}.")
        if not isinstance(description or "", str):
            raise InputError(f"The description of {name!r} must be a string or None, got {description!r}.")
    backbone = load_backbone(backbone)
    if not backbone.embed_names:
        raise InputError(f"The backbone {backbone.name} cannot read names. The default backbone and any SigLIP can.")
    subjects = [
        f"{name}, {description.strip().rstrip('.')}" if description and description.strip() else name
        for name, (_, description) in zip(clean_names([name for name, _ in entries]), entries, strict=True)
    ]
    prompts = [template.format(subject) for subject in subjects for template in PROMPT_TEMPLATES]
    # The tokenizer rejects the surrogates that represent undecodable bytes in a file name.
    vectors = l2_normalize(backbone.embed_names([prompt.encode(errors="ignore").decode() for prompt in prompts]))
    return l2_normalize(vectors.reshape(len(subjects), len(PROMPT_TEMPLATES), -1).mean(axis=1))
