"""The settings of each part of training. They are flat for users, and each part is handed only its own group.

They stand apart from the code that they govern so that the command can list them without loading torch.
"""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from art_s2o.threat import parse_radius

Radius = Annotated[float, BeforeValidator(lambda value: parse_radius(value, "it"))]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Part = TypeVar("Part", bound="Settings")


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    for name in sorted(set(given) - set(known := list(known))):
        close = difflib.get_close_matches(name, known, 1)
        raise ValueError(f"unknown setting {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


class Settings(BaseModel):
    """A group of settings: a frozen pydantic model, with a typed field and a default for each."""

    model_config = ConfigDict(extra="allow", frozen=True, use_attribute_docstrings=True, protected_namespaces=())

    @classmethod
    def parse(cls, fields: Mapping[str, object]) -> Self:
        """Validate, and report the first mistake in one line. Unknown names are left to any plug-ins."""
        refuse_unknown(() if fields.get("plugins") else fields, cls.model_fields)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            mistake = error.errors()[0]
            name, message = str((*mistake["loc"], cls.__name__)[0]), mistake["msg"].removeprefix("Value error, ")
            raise ValueError(f"{name}={reprlib.repr(fields.get(name))}: {message}") from None

    def part(self, kind: type[Part]) -> Part:
        """Those of these settings that ``kind`` declares."""
        return kind.parse({name: value for name, value in self if name in kind.model_fields})


class MethodSettings(Settings):
    """The objective."""

    method: str = "pgd"
    """pgd, trades, mart, avmixup, fast, nfgsm, fgsm, paired, clean, or module:objective."""
    method_args: dict[str, Any] = {}
    """Arguments of the method's class or function, as in --method-args.gamma 1.5."""
    beta: Amount | None = None
    """Weight of the consistency term of trades and mart (6 if not given) and of paired (30)."""
    label_smoothing: Share = 0
    """Share of each target spread over all classes."""


class AttackSettings(Settings):
    """The inner attack."""

    max_iter: Count = 10
    """Steps of the inner attack."""
    eps_step: Radius | None = None
    """Its step size; follows from eps and max_iter if not given."""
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


class S2OSettings(Settings):
    """The S²O plug-in."""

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


class AWPSettings(Settings):
    """The AWP plug-in."""

    awp: bool = False
    """Adversarial weight perturbation."""
    awp_gamma: Amount | None = None
    """Its relative size; 0.005 for trades, mart and paired, else 0.01, if not given."""
    awp_warmup: Amount = 0
    """Epochs before it starts."""


class AverageSettings(Settings):
    """The weight average's plug-in."""

    average: Annotated[float, Field(ge=0, lt=1)] = 0
    """Decay per update of the weight average, which then is the result; 0 turns it off."""
    average_statistics: bool = True
    """Average BatchNorm's running statistics too; else they are copied from the model."""


class ClippingSettings(Settings):
    """The spectral clipping plug-in."""

    spectral_limit: Annotated[float, Field(gt=0)] | None = None
    """Clip the singular values of every convolution and dense layer to this."""
    spectral_interval: Count = 5
    """Updates between clippings."""


class LOTOSSettings(Settings):
    """The LOTOS plug-in."""

    lotos: Amount = 0
    """Weight of the LOTOS penalty between an ensemble's members; its authors use 0.05."""
    lotos_k: Count = 1
    """Singular vectors per layer in that penalty."""
    lotos_mal: Amount = 0.8
    """Length that a layer may give another member's top direction free of charge."""


class ShortcutSettings(Settings):
    """Which shortcuts may be taken."""

    amp: bool | None = None
    """bfloat16 autocast; if not given, on where it is native and proves as good. Off, the update is in float32."""
    compile: bool | None = None
    """torch.compile, with CUDA graphs on a GPU; on for CUDA if not given."""
    attack_amp: bool = True
    """Let the inner attack run in bfloat16 where that proves as good. Off, only amp turns bfloat16 on."""
    shortcuts: bool = True
    """Off is the plain path, but for amp or compile if they are given."""


class ValidationSettings(Settings):
    """Robust validation, and what ends or mends a run."""

    validation_interval: Count = 1
    """Epochs between robust validations; the last epoch always has one."""
    validation_size: Annotated[int, Field(ge=0)] | None = 1000
    """Most samples validated on."""
    validation_steps: Count = 10
    """Length of validation's search, which costs at most two PGD attacks of so many steps."""
    patience: Count | None = None
    """Stop after this many validations without a new best."""
    on_collapse: Literal["recover", "stop", "ignore"] = "recover"
    """When training with one attack step collapses: go back and on with more steps, go back and stop, or do nothing."""


class Training(
    ValidationSettings,
    ShortcutSettings,
    LOTOSSettings,
    ClippingSettings,
    AverageSettings,
    AWPSettings,
    S2OSettings,
    AttackSettings,
    MethodSettings,
):
    """How the loop trains, whatever the model, data and optimiser."""

    accumulate: Count = 1
    """Batches per update."""
    clip_grad: Annotated[float, Field(gt=0)] | None = None
    """Largest L2 norm of the gradient."""
    plugins: Names = []
    """Plug-ins of your own, as module:Class. Their settings are given like any other."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """Seed of everything random."""
