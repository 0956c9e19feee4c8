"""Prediction with names, and `familiarity`.

A task's size is given as ways x shots. The times with names include the fit. Each time is the best of 7, and each
baseline runs on its faster number of threads.
"""

from common import draw_episode_arrays
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors

import kshot_jax as ks
from jobs.functions import compare_job

REPEATS = 7


def time_queries(data, ways, shots, query_count):
    (x,), (y,), (queries,), labels = draw_episode_arrays(data, ways, shots, 1, query_count // ways, seed=7)
    size = f"{ways} x {shots}, {len(queries):,} queries"
    model = ks.KShotClassifier().fit(x, y)
    names = {label: queries[labels == label].mean(axis=0) for label in range(ways)}
    compare_job(
        f"With names, {size}",
        lambda: ks.KShotClassifier(class_vectors=names).fit(x, y).predict(queries),
        "`LogisticRegression`",
        lambda: LogisticRegression().fit(x, y).predict(queries),
        repeats=REPEATS,
    )
    compare_job(
        f"`familiarity`, {size}",
        lambda: model.familiarity(queries),
        "`NearestNeighbors`",
        lambda: NearestNeighbors(n_neighbors=1).fit(x).kneighbors(queries),
        repeats=REPEATS,
    )


def run(base, new):
    time_queries(new, 7, 3, 350)
    time_queries(base, 60, 12, 18_000)
