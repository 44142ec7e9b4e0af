"""S²O for any training loop."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from art_s2o.network import as_logits, split_normalization
from art_s2o.network.layers import Layer, declared_heads, named_layers, weight_layers
from art_s2o.network.taps import Calls, Tap, listening
from art_s2o.s2o import laplace, onset, soft_label
from art_s2o.support.errors import InertRegularizer
from art_s2o.support.group import WORLD, Group

FORMS = ("laplace", "soft-label")
STREAMS = ("clean", "adversarial")
LAPLACE_ALPHA = 2.0
DEFAULT_VARIANT = {"onset": 0.25, "guard": 0.0}  # goes with the default alpha, on the head


class S2ORegularizer:
    """Adds S²O (Jin et al., 2022), a penalty on the correlation between a layer's weights, to the loss of any loop.

    ``laplace`` gives fit + alpha (|corr(A^-1)|_F^2 - d) / d, for the running covariance A of the layer's d inputs,
    with two small terms against dead units and a collapse of the rank. ``soft-label`` is :class:`S2OCriterion`'s loss.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        >>> x, y = torch.rand(16, 4), torch.randint(3, (16,))
        >>> s2o = S2ORegularizer(model)
        >>> with s2o.record():
        ...     logits = model(x)
        >>> s2o(nn.functional.cross_entropy(logits, y), y).backward()

    Args:
        model: It may be compiled or wrapped for distribution, before or after this call.
        form: ``"laplace"`` or ``"soft-label"``.
        alpha: The strength; if not given, 0.1 for ``soft-label``. 0 turns S²O off. If it is not given for
            ``laplace``, it is 2, and on the head it sets in only as the model comes to fit its examples.
        layers: For ``laplace``, the name or names of Linear or Conv2d layers; the head if not given.
        true_share: For ``soft-label``, the share on the true class; 2/K, at most one half, if not given.
        group: The processes whose batches are pooled; all of ``torch.distributed`` if not given.
        **variant: For ``laplace``, the fields of :class:`art_s2o.s2o.laplace.Variant`.
    """

    def __init__(
        self,
        model: nn.Module,
        form: str = "laplace",
        alpha: float | None = None,
        *,
        layers: str | Sequence[str] | None = None,
        true_share: float | None = None,
        group: Group = WORLD,
        **variant: Any,
    ) -> None:
        if form not in FORMS:
            raise ValueError(f"form must be 'laplace' or 'soft-label', not {form!r}")
        if alpha is None:
            variant = DEFAULT_VARIANT | variant if form == "laplace" and not layers else variant
            alpha = LAPLACE_ALPHA if form == "laplace" else soft_label.DEFAULT_ALPHA
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be zero or more, not {alpha}")
        if unknown := variant.keys() - vars(laplace.Variant()).keys():
            raise ValueError(f"laplace has no option {min(unknown)!r}; it has {', '.join(vars(laplace.Variant()))}")
        self.form, self.alpha, self.true_share, self.variant = form, alpha, true_share, laplace.Variant(**variant)
        self.layers = [layers] if isinstance(layers, str) else list(layers or [])
        self._net, self._group = split_normalization(model)[0], group
        self._calls: Calls = []
        self._taps: dict[str, Tap] = {}
        self._factors: dict[str, dict[str, Tensor]] = {}
        if form == "soft-label":
            soft_label.check_options(alpha, true_share)
            if self.layers or variant:
                raise ValueError(
                    "the soft-label form acts on the logits; layers and variants belong to the laplace form"
                )
        elif alpha:
            self.layers = self.layers or declared_heads(self._net)
            self._chosen_layers()

    def _chosen_layers(self) -> dict[str, Layer]:
        layers = named_layers(self._net, self.layers)
        for name, layer in layers.items():
            if (width := layer.weight[0].numel()) > laplace.MAX_FEATURES:
                raise ValueError(
                    f"layer {name!r} has {width} inputs and the laplace form takes at most {laplace.MAX_FEATURES}; "
                    "name a narrower layer or use form='soft-label'"
                )
        return layers

    @contextmanager
    def record(self) -> Iterator[None]:
        """Listen to one forward pass, or to the clean and then the adversarial one. Run the attack outside."""
        self._calls.clear()
        modules: Mapping[str, nn.Module] = {}
        if self.alpha and self.form == "soft-label":
            modules = {"": self._net}
        elif self.alpha:
            modules = self._chosen_layers() or weight_layers(self._net)
        # Compiled code is reused only while the taps are the same objects.
        if {name: tap.module for name, tap in self._taps.items()} != modules:
            self._taps = {n: Tap(n, m, self._calls, self.form == "soft-label") for n, m in modules.items()}
        with listening(self._taps):
            yield
        if self.form == "laplace" and not self.layers and self._calls:
            self.layers = [self._calls[-1][0]]

    def _take_recorded(self) -> dict[str, list[Tensor]]:
        names = self.layers or [""]
        recorded = {
            name: [value if name else as_logits(value) for seen, value in self._calls if seen == name] for name in names
        }
        self._calls.clear()
        for name, passes in recorded.items():
            where = f"layer {name!r}" if name else "the model"
            if not passes:
                raise InertRegularizer(f"S²O recorded nothing from {where}: call the model inside `with s2o.record():`")
            if len(passes) > 2:
                raise InertRegularizer(
                    f"S²O recorded {len(passes)} forward passes of {where}, and takes one or two: "
                    "run the attack before `with s2o.record():`"
                )
            if not all(value.requires_grad for value in passes):
                raise InertRegularizer(
                    f"the features that S²O recorded at {where} carry no gradient, so it would do nothing: leave "
                    "torch.no_grad(), unfreeze the layers before it, or use form='soft-label' or alpha=0"
                )
        return recorded

    @torch.compiler.disable
    def penalty(self, y: Tensor | None = None, *, stream: str = "adversarial") -> Tensor:
        """The unweighted term, averaged over what was just recorded. A lone pass counts as ``stream``."""
        recorded = self._take_recorded()
        if self.form == "soft-label":
            if y is None:
                raise ValueError("the soft-label form needs the targets: call s2o(loss, y)")
            terms = [soft_label.soft_label_loss(logits, y, self.true_share, self._group) for logits in recorded[""]]
        else:
            terms = [
                laplace.running_penalty(
                    laplace.input_rows(layer, inputs),
                    layer.weight,
                    self._factors.setdefault(f"{name}/{kind}", {}),
                    self.variant,
                    self._group,
                )
                for name, layer in self._chosen_layers().items()
                for kind, inputs in zip(STREAMS if len(recorded[name]) == 2 else [stream], recorded[name], strict=True)
            ]
            term = torch.stack(terms).mean()
            if self.variant.output_factor:
                head = self._net.get_submodule(self.layers[-1])
                dtype = next(head.parameters()).dtype  # what was recorded under autocast is narrower
                logits = [head(x.to(dtype)) for x in recorded[self.layers[-1]]]
                outputs = [laplace.output_penalty(z, self.variant.damping) for z in logits]
                term = term + torch.stack(outputs).mean()
            known = y is not None or stream == "clean"  # a loop that never gives labels gets the whole gradient
            return self._gated(term, recorded[self.layers[-1]][-1], y) if self.variant.onset and known else term
        return torch.stack(terms).mean()

    def _gated(self, term: Tensor, inputs: Tensor, y: Tensor | None) -> Tensor:
        name, head = list(self._chosen_layers().items())[-1]
        state = self._factors.setdefault(f"{name}/fit", {})
        if y is not None:
            onset.follow_fit(head, inputs, y, state, self._group)
        return onset.gated(term, state, self.variant.onset)

    @property
    def fit_weight(self) -> float:
        """What the fit term is multiplied by: ``soft-label`` takes its share from it."""
        return 1 - self.alpha if self.form == "soft-label" else 1

    def __call__(self, fit: Tensor, y: Tensor | None = None) -> Tensor:
        """The scalar loss ``fit`` with S²O on what was just recorded. ``soft-label`` needs the targets ``y``.

        Add a consistency term, such as TRADES' KL, to the result.
        """
        return self.fit_weight * fit + self.alpha * self.penalty(y) if self.alpha else fit

    def state_dict(self) -> dict[str, Tensor]:
        """``laplace``'s running factors, to save with a checkpoint."""
        return {f"{key}/{part}": value for key, state in self._factors.items() for part, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from what :meth:`state_dict` gave, for the same layers."""
        factors: dict[str, dict[str, Tensor]] = {}
        for path, value in state.items():
            key, _, part = path.rpartition("/")
            factors.setdefault(key, {})[part] = value.clone()
        saved = {key.rpartition("/")[0] for key in factors}
        if saved and self.layers and saved != set(self.layers):
            raise ValueError(f"the saved S²O state is for the layers {sorted(saved)}, not {self.layers}")
        self._factors = factors
