"""The statistics of a task on which the hyperparameters depend. Those of absent evidence are zero."""

from typing import NamedTuple

from kshot_jax.array_ops import Scalar


class SupportStatistics(NamedTuple):
    """Statistics of the labelled examples."""

    inverse_shots: Scalar  # classes with examples / examples
    log_shots: Scalar
    inverse_count: Scalar  # 1 / (examples + 1)
    log_class_count: Scalar  # log((classes with examples + 1) / 10)
    feature_deficit: Scalar  # max(log(60 / (non-constant features + 1)), 0); zero for embeddings
    one_shot_feature_deficit: Scalar  # feature_deficit * inverse_shots
    log_width: Scalar  # log of the participation ratio of the features' variances, over 100
    log_dimension: Scalar  # log of the participation ratio of the covariance's eigenvalues, over its prior value
    dimension_reliability: Scalar  # the weight of the data, against the prior value, in log_dimension
    norm_variation: Scalar  # the standard deviation of the log squared norms, mapped to [0, 1)
    separation: Scalar  # the logit of the fraction of the variance that lies between classes


class PriorStatistics(NamedTuple):
    """Statistics of the examples under a learned prior."""

    trust: Scalar = 0.0  # the probability that the task is of the prior's domain
    log_class_count: Scalar = 0.0  # log(base classes / 32)
    unvalidated: Scalar = 0.0  # trust, if the backbone may have been trained on the base classes
    norm_deficit: Scalar = 0.0  # unvalidated * tanh of the fall in log squared norm from the base classes'


class NameStatistics(NamedTuple):
    """Statistics of the class vectors."""

    trust: Scalar = 0.0  # the probability that they are informative
    agreement: Scalar = 0.0  # the probability that they give to the examples' labels, above chance


class ViewStatistics(NamedTuple):
    """Statistics of the examples' further views."""

    present: Scalar = 0.0
    variance: Scalar = 0.0  # tanh of the variance between views, relative to that between examples


class PoolStatistics(NamedTuple):
    """Statistics of the unlabelled examples."""

    present: Scalar = 0.0
    shift: Scalar = 0.0  # log(1 + the squared t statistic between their mean and the examples')
    variance_ratio: Scalar = 0.0  # tanh of the log ratio of their variance to the examples'


class TaskStatistics(NamedTuple):
    """All statistics of one task. A hyperparameter names one by its path, such as `support.log_width`."""

    support: SupportStatistics
    prior: PriorStatistics
    names: NameStatistics
    views: ViewStatistics
    pool: PoolStatistics


class QueryStatistics(NamedTuple):
    """The covariates of open-set prediction, each `[queries]`. The first eight are multiplied by the first."""

    labelled_mass: Scalar  # the predicted probability of the classes that have examples
    nearest_distance: Scalar  # log squared distance to the nearest example
    many_shot_nearest_distance: Scalar  # nearest_distance * (1 - inverse_shots)
    centre_distance: Scalar  # log squared distance to the centre
    nearest_angle: Scalar  # tanh of the squared distance to the nearest example, relative to the examples' norm
    best_mean_score: Scalar
    typical_distance: Scalar  # the mean of nearest_distance between the examples themselves
    variance_fraction: Scalar  # the examples' variance over their mean squared norm
    best_log_prob: Scalar
    relative_name_cosine: Scalar = 0.0  # log ratio of the best name's cosine to the examples' own
    name_cosine: Scalar = 0.0  # log of the best name's cosine
    zero_shot_name_cosine: Scalar = 0.0  # name_cosine * (1 - labelled_mass)
    best_name_score: Scalar = 0.0
