"""S²O, second-order statistics of weights (Jin et al., CVPR 2022), in its two forms."""

from art_s2o.s2o.regularizer import S2ORegularizer
from art_s2o.s2o.soft_label import S2OCriterion

__all__ = ["S2OCriterion", "S2ORegularizer"]
