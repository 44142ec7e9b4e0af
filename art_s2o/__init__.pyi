from .adapters.loss import AdversarialLoss as AdversarialLoss
from .evaluation import Report as Report
from .evaluation import evaluate as evaluate
from .evaluation import evaluate_corruptions as evaluate_corruptions
from .evaluation import evaluate_ensemble as evaluate_ensemble
from .evaluation import transfer as transfer
from .export import export_robustbench as export_robustbench
from .export import export_timm as export_timm
from .network import Ensemble as Ensemble
from .runs.loading import load_model as load_model
from .s2o import S2OCriterion as S2OCriterion
from .s2o import S2ORegularizer as S2ORegularizer
from .statistics import weight_statistics as weight_statistics
from .trainer import AdversarialTrainerS2O as AdversarialTrainerS2O

__version__: str
