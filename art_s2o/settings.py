"""Every setting of training, declared once for the ART trainer, recipe files and the command's flags."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from art_s2o.units import Norm, parse_norm, parse_radius

Radius = Annotated[float, BeforeValidator(lambda value: parse_radius(value, "it"))]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Training(BaseModel):
    """How the loop trains, whatever the model, data and optimiser."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, protected_namespaces=())

    method: str = "pgd"
    """pgd, trades, mart, avmixup, fast, nfgsm, clean, or module:objective."""
    max_iter: Count = 10
    """Steps of the inner attack."""
    eps_step: Radius | None = None
    """Its step size; follows from eps and max_iter if not given."""
    beta: Amount | None = None
    """Weight of the consistency term of trades and mart; 6 if not given."""
    uniform_start: bool = False
    """Start the attack of trades and mart anywhere in the ball, and not beside the clean input."""
    attack_batch_statistics: bool = False
    """In the attack, BatchNorm uses each batch's statistics and not its running ones."""
    ratio: Share = 1.0
    """Share of each batch that is attacked; the rest stays clean."""
    eps_warmup: Amount = 0
    """Epochs over which eps grows from zero."""
    eps_factor: Annotated[float, Field(gt=0, le=4)] = 1
    """Train at this multiple of eps, to make up for an attack of few steps. Validation stays at eps."""
    form: Literal["laplace", "soft-label"] = "laplace"
    """The form of S²O."""
    alpha: Amount | None = None
    """Strength of S²O; 0 turns it off. The form's and method's own default if not given."""
    layers: Names | None = None
    """Linear or Conv2d layers for laplace; the head if not given."""
    laplace: dict[str, bool | float] = {}
    """A variant of laplace: decay, damping, centre, guard, log_determinant, output_factor."""
    alpha_warmup: Amount = 0
    """Epochs over which alpha grows from zero."""
    clean_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Share of the batch in the clean pass that laplace adds to a method without one."""
    clean_interval: Count = 4
    """Updates between those clean passes."""
    awp: bool = False
    """Adversarial weight perturbation."""
    awp_gamma: Amount | None = None
    """Its relative size; 0.005 for trades and mart, else 0.01, if not given."""
    awp_warmup: Amount = 0
    """Epochs before it starts."""
    average: Annotated[float, Field(ge=0, lt=1)] = 0
    """Decay per update of the weight average, which then is the result; 0 turns it off."""
    average_statistics: bool = True
    """Average BatchNorm's running statistics too; else they are copied from the model."""
    label_smoothing: Share = 0
    """Share of each target spread over all classes."""
    accumulate: Count = 1
    """Batches per update."""
    clip_grad: Annotated[float, Field(gt=0)] | None = None
    """Largest L2 norm of the gradient."""
    spectral_limit: Annotated[float, Field(gt=0)] | None = None
    """Clip the singular values of every convolution and dense layer to this."""
    spectral_interval: Count = 5
    """Updates between clippings."""
    lotos: Amount = 0
    """Weight of the LOTOS penalty between an ensemble's members; its authors use 0.05."""
    lotos_k: Count = 1
    """Singular vectors per layer in that penalty."""
    lotos_mal: Amount = 0.8
    """Length that a layer may give another member's top direction free of charge."""
    amp: bool | None = None
    """bfloat16 autocast; if not given, on where it is native and proves as good. Off, the update is in float32."""
    compile: bool | None = None
    """torch.compile, with CUDA graphs on a GPU; on for CUDA if not given."""
    attack_amp: bool = True
    """Let the inner attack run in bfloat16 where that proves as good. Off, only amp turns bfloat16 on."""
    shortcuts: bool = True
    """Off is the plain path, but for amp or compile if they are given."""
    validation_interval: Count = 1
    """Epochs between robust validations; the last epoch always has one."""
    validation_size: Annotated[int, Field(ge=0)] | None = 1000
    """Most samples validated on."""
    validation_steps: Count = 10
    """Steps of each of validation's two PGD attacks."""
    patience: Count | None = None
    """Stop after this many validations without a new best."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """Seed of everything random."""

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Validate, and report the first mistake in one line."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            mistake = error.errors()[0]
            name = str(mistake["loc"][0])
            if mistake["type"] == "extra_forbidden":
                close = difflib.get_close_matches(name, cls.model_fields, 1)
                raise ValueError(
                    f"unknown setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
                ) from None
            message = mistake["msg"].removeprefix("Value error, ")
            raise ValueError(f"{name}={reprlib.repr(fields.get(name))}: {message}") from None


class Recipe(Training):
    """A whole run: the model, the data, the optimiser and the loop's settings."""

    data: str | None = None
    """A data set's name, a folder with train.npz and test.npz, or a folder of class folders."""
    eps: Radius | None = None
    """Radius of the threat model, such as 8/255, in the units of the bounds."""
    norm: Annotated[Norm, BeforeValidator(parse_norm)] = "Linf"
    """Linf or L2."""
    bounds: tuple[float, float] = (0, 1)
    """Lowest and highest valid input."""
    model: str = "preact_resnet18"
    """preact_resnet18, wrn_DEPTH_WIDTH[_silu], small_cnn, mlp, a RobNet, a timm name, module:factory, or A+B."""
    members: Count = 1
    """Train an ensemble of this many of the model."""
    model_args: dict[str, Any] = {}
    """Arguments of the architecture, as in --model-args.width 32."""
    norm_momentum: Annotated[float, Field(gt=0, le=1)] | None = None
    """Momentum of BatchNorm's running statistics; the architecture's own if not given."""
    pretrained: bool = False
    """Start from timm's weights."""
    init_weights: str | None = None
    """Start from this weights file, or from this run with its normalisation."""
    mean: list[float] | None = None
    """Per-channel input mean, subtracted inside the model."""
    std: list[float] | None = None
    """Per-channel input standard deviation."""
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
    epochs: Count = 20
    """Passes over the training set."""
    batch_size: Count = 128
    """Samples per batch, over all processes."""
    optimizer: str = "momentum"
    """A timm optimiser: momentum is classic SGD, nesterov is Nesterov's, adamw, and so on."""
    lr: Annotated[float, Field(gt=0)] = 0.1
    """Peak learning rate."""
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
    seed: Annotated[int, Field(ge=0)] = 0
    """Seed of everything random."""


class Search(Recipe):
    """An architecture search. The fields of a recipe train the supernet, and then each candidate briefly."""

    model: str = "robnet_36_20_supernet"
    """robnet_WIDTH_DEPTH_supernet, or robnet_WIDTH_DEPTH_sSTRIDE_supernet for a strided stem."""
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
