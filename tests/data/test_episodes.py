import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from jfsl.data.samplers.episodes import Setting

sizes = st.lists(st.integers(8, 30), min_size=6, max_size=12).map(np.array)
settings = st.builds(Setting, st.integers(2, 6), st.integers(1, 4), st.integers(2, 4))
seeds = st.integers(0, 2**70)


@given(sizes, settings, seeds)
def test_episodes_have_distinct_images_of_distinct_classes(sizes, setting, seed):
    class_of = np.repeat(np.arange(len(sizes)), sizes)
    episodes = setting.sample(sizes, seed, range(5))
    for episode in map(episodes.take, range(5)):
        images = np.r_[episode.support, episode.queries]
        labels = np.r_[episode.support_labels, episode.query_labels]
        assert len(set(images)) == len(images)
        assert len(set(zip(labels, class_of[images], strict=True))) == setting.ways
        assert len(set(class_of[images])) == setting.ways
        assert list(np.bincount(episode.support_labels)) == [setting.shots] * setting.ways
        assert list(np.bincount(episode.query_labels)) == [setting.queries] * setting.ways


@given(sizes, settings, seeds)
def test_an_episode_depends_on_its_number_and_fewer_queries_are_a_subset(sizes, setting, seed):
    among_others = setting.sample(sizes, seed, range(9)).take(7)
    alone = Setting(setting.ways, setting.shots, 1).sample(sizes, seed, range(7, 8)).take(0)
    assert list(alone.support) == list(among_others.support)
    assert set(alone.queries) < set(among_others.queries)
    assert list(alone.seeds) == list(among_others.seeds)


def test_sampling_is_uniform_so_neighbouring_frames_are_no_likelier():
    episodes = Setting(2, 1, 1).sample(np.array([10, 10, 10]), 0, range(20_000))
    own = episodes.queries[episodes.query_labels == 1]
    pairs = np.bincount(episodes.support[:, 1] * 10 + own % 10, minlength=300)
    distinct = np.tile(~np.eye(10, dtype=bool), (3, 1)).ravel()
    assert chisquare(pairs[distinct]).pvalue > 0.01


def test_seeds_give_other_episodes():
    first, second = (Setting(5, 1).sample(np.full(50, 20), seed, range(3)) for seed in (0, 1))
    assert not np.array_equal(first.support, second.support)
