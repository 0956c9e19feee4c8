"""The partition of a collection for `kshot embed --shard`, and the checks of a set of shards."""

from collections import defaultdict
from collections.abc import Sequence

from kshot_jax.errors import InputError
from kshot_jax.io.formats.embeddings import EmbeddingFile, Shard
from kshot_jax.progress import format_list


def select_shard[T](items: Sequence[T], shard: Shard) -> Sequence[T]:
    """Return a contiguous part of `items`. The parts' sizes differ by at most 1."""
    return items[len(items) * (shard.number - 1) // shard.total : len(items) * shard.number // shard.total]


def order_shards(files: Sequence[EmbeddingFile]) -> tuple[list[EmbeddingFile], list[Shard]]:
    """Return `files` with each collection's shards in order, and the missing shards.

    Raise InputError if shards overlap, or if they are incomplete and come from different collections.
    """
    groups = defaultdict[object, dict[Shard, EmbeddingFile]](dict)
    for file in files:
        shard = file.header.shard if file.header else Shard(1, 1)
        group = groups[file.header.collection_hash if file.header and shard.total > 1 else file]
        for other_shard, other in group.items():
            if other_shard == shard or other_shard.total != shard.total:
                raise InputError(
                    f"{other.path} (shard {other_shard}) and {file.path} (shard {shard}) overlap, or divide one "
                    "collection in different ways. Give the files of one run of `kshot embed`."
                )
        group[shard] = file
    missing: list[Shard] = []
    incomplete = []
    for group in groups.values():
        shard, file = next(iter(group.items()))
        if len(group) < shard.total:
            incomplete.append(file.path)
            expected = [Shard(number + 1, shard.total) for number in range(shard.total)]
            missing += [candidate for candidate in expected if candidate not in group]
    if len(incomplete) > 1:
        raise InputError(
            f"{format_list(incomplete)} are shards of different collections, or the collection changed between them. "
            "Run `kshot embed` again for every shard."
        )
    return [group[shard] for group in groups.values() for shard in sorted(group)], missing
