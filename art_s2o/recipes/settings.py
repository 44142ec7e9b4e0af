"""The settings of a whole run, and of a search, for recipe files and the command's flags."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from art_s2o import threat
from art_s2o.training.settings import Amount, Count, Names, Settings, Share, Training


def _norm_name(value: str) -> str:
    return value if ":" in str(value) else threat.find_norm(value).name


def _mask(value: object) -> object:
    value = threat.read_entries(value, "the mask")
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _range(value: object) -> object:
    """An open end is stored as null, which JSON has."""
    ends = threat.read_entries(value, "a range")
    return (
        [None if str(end).lstrip("+-.") == "inf" else end for end in ends] if isinstance(ends, list | tuple) else ends
    )


Radii = Annotated[Any, BeforeValidator(lambda value: value if value is None else threat.parse_eps(value, "it"))]
Range = Annotated[tuple[float | None, float | None], BeforeValidator(_range)]


@dataclass
class Provenance:
    """Where a recipe's values came from. It takes no part in comparing recipes.

    Attributes:
        base: The shipped recipe that it rests on, if any.
        untouched: The values that neither a flag nor a file of the user's gave, by their flat names.
    """

    base: str | None = field(default=None, compare=False)
    untouched: dict[str, object] = field(default_factory=dict, compare=False)


class DataSettings(Settings):
    """What a run trains on."""

    data: str | None = None
    """A data set's name, a folder with train.npz and test.npz, a folder of class folders, or a CSV file."""
    label: str | None = None
    """A table's column of labels; the one called label, target, class or y if not given."""
    ignore: Names = []
    """Its columns that are no features."""
    image_size: Count | None = None
    """Side that image files are brought to."""
    train_size: Count | None = None
    """Train on only this many samples, with each class in proportion."""
    crop: Annotated[int, Field(ge=0)] = 0
    """Padding of the random crop, in pixels."""
    flip: bool = False
    """Random horizontal flip."""
    extra_data: str | None = None
    """An .npz file or a folder of class folders with extra or generated data."""
    extra_share: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """Share of each batch taken from extra_data."""
    extra_generated: bool = False
    """extra_data come from a generative model of the training set alone. RobustBench does not count those."""
    batch_size: Count | None = 128
    """Samples per batch, over all processes. With null in a recipe it follows from the number of samples."""
    min_epoch: Annotated[int, Field(ge=0, le=10**8)] = 0
    """Fewest samples in an epoch; a smaller set is repeated."""
    balance: Share = 0
    """How far rare classes are drawn more often: 0 not at all, 1 until all are equally common."""


class ModelSettings(Settings):
    """The network and its first weights."""

    model: str = "preact_resnet18"
    """One of ours (art-s2o list models), a timm name, a Hugging Face id, module:factory, or A+B."""
    members: Count = 1
    """Train an ensemble of this many of the model."""
    model_args: dict[str, Any] = {}
    """Arguments of the architecture, as in --model-args.width 32."""
    norm_momentum: Annotated[float, Field(gt=0, le=1)] | None = None
    """Momentum of BatchNorm's running statistics; the architecture's own if not given."""
    min_side: Count | None = None
    """Smaller images are enlarged to this inside the model, so that eps stays in their own pixels."""
    pretrained: bool = False
    """Start from timm's or Hugging Face's weights."""
    init_weights: str | None = None
    """Start from this weights file, or from this run with its normalisation."""
    mean: list[float] | None = None
    """Per-channel input mean, subtracted inside the model."""
    std: list[float] | None = None
    """Per-channel input standard deviation."""


class OptimizerSettings(Settings):
    """The optimiser and its schedule."""

    optimizer: str = "momentum"
    """A timm optimiser: momentum is classic SGD, nesterov is Nesterov's, adamw, and so on."""
    lr: Annotated[float, Field(gt=0)] | None = 0.1
    """Peak learning rate. With null in a recipe, one for fine-tuning with Adam follows from the first weights."""
    momentum: Share = 0.9
    """Momentum of SGD."""
    weight_decay: Amount = 5e-4
    """Weight decay."""
    decay_norms: bool = True
    """Whether weight decay also acts on biases and normalisation layers."""
    schedule: Literal["step", "cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0
    """Share of the run over which the learning rate rises from zero."""
    milestones: list[Share] = [0.5, 0.75]
    """Shares of the run at which the step schedule cuts the rate tenfold."""


class Recipe(OptimizerSettings, ModelSettings, DataSettings, Training):
    """A whole run: the threat model, the network, the data, the optimiser and the loop's settings."""

    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    eps: Radii = None
    """Radius, such as 8/255, in the units of the bounds. Or Linf=8/255,L1=12, age=1,income=500 or a .npy file."""
    mask: Annotated[Any, BeforeValidator(_mask)] = None
    """What alone may change: a table's columns, as in age,income, or a .npy file that broadcasts to one sample."""
    norm: Annotated[str, BeforeValidator(_norm_name)] = "Linf"
    """Linf, L2, L1 or module:Class."""
    bounds: tuple[float, float] | dict[str, Range] = (0, 1)
    """Lowest and highest valid input; in a recipe, also for each of a table's columns."""
    epochs: Count = 20
    """Passes over the training set."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seed of everything random."""


class SearchRecipe(Recipe):
    """An architecture search. The fields of a recipe train the supernet, and then each candidate briefly."""

    model: str = "robnet_36_20_supernet"
    """robnet_WIDTH_DEPTH_supernet, or robnet_WIDTH_DEPTH_sSTRIDE_supernet for a strided stem."""
    batch_size: Count = 128
    """Samples per batch."""
    cells: Literal["shared", "free"] = "shared"
    """Whether all cells of a candidate are alike."""
    budget: Literal["any", "small", "medium", "large"] = "any"
    """Convolutions per cell: up to 7, 8 to 10, or 11 and more."""
    max_parameters: Count | None = None
    """Most parameters of a candidate."""
    candidates: Annotated[int, Field(ge=1, le=100_000)] = 1000
    """Architectures drawn."""
    keep: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of them, by lowest FSP distance, that is fine-tuned and ranked."""
    recalibration_size: Annotated[int, Field(ge=2)] = 1024
    """Samples that a candidate's BatchNorm statistics are taken on."""
    fsp_size: Count = 256
    """Samples that its FSP distance is measured on."""
    finetune_size: Annotated[int, Field(ge=2)] | None = None
    """Samples that it is fine-tuned on; all if not given."""
    finetune_epochs: Count = 3
    """Passes over those."""
    finetune_lr: Annotated[float, Field(gt=0)] = 0.01
    """Peak learning rate of the fine-tuning."""
