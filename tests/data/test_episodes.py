import numpy as np
import pytest

from kshot_jax import InputError, sample_episodes
from kshot_jax.data.dataset import Dataset
from kshot_jax.data.episodes import EpisodePlan, draw_episodes

DATA = Dataset(np.zeros((120, 2)), np.arange(120) % 8, np.arange(120) >= 80, tuple("abcdefgh"), "")
PLAN = EpisodePlan(ways=3, shots=4, queries=2, restarts=2)


@pytest.mark.parametrize("from_test", [False, True])
def test_draw_episodes_gives_disjoint_rows_of_same_classes(from_test):
    episodes = draw_episodes(DATA, PLAN._replace(from_test=from_test), 0, 6)
    for support, query in zip(episodes.support, episodes.query, strict=True):
        assert len({*support, *query}) == 18
        np.testing.assert_array_equal(DATA.y[support][::4], DATA.y[query][::2])


def test_draw_episodes_takes_queries_from_test_examples():
    episodes = draw_episodes(DATA, PLAN._replace(from_test=True), 0, 6)
    assert DATA.is_test[episodes.query].all()
    assert not DATA.is_test[episodes.support].any()


def test_draw_episodes_shares_classes_between_restarts():
    first, second = draw_episodes(DATA, PLAN, 0, 2).support
    np.testing.assert_array_equal(DATA.y[first], DATA.y[second])
    assert (first != second).any()


def test_draw_episodes_nests_supports_in_shots():
    one_shot = draw_episodes(DATA, PLAN._replace(shots=1), 0, stop=6, start=2)
    np.testing.assert_array_equal(one_shot.support, draw_episodes(DATA, PLAN, 0, 6).support[2:, ::4])


def test_draw_episodes_names_class_with_too_few_examples():
    with pytest.raises(InputError, match="'c' has 14 examples"):
        draw_episodes(DATA.subset(np.arange(120) != 2), EpisodePlan(3, 14), 0, 1)


def test_sample_episodes_rejects_invalid_count():
    with pytest.raises(InputError, match="ways must be an integer >= 2, got 1"):
        sample_episodes(DATA.y, ways=1)
