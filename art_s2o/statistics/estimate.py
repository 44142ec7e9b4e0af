"""``weight_statistics``: run an estimator on clean and on adversarial data, a few layers at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from art_s2o.adapters.classifier import Model, bounds_of
from art_s2o.attacks import PGD
from art_s2o.attacks.descent import input_gradient
from art_s2o.data.arrays import as_inputs, as_labels
from art_s2o.data.samples import Data, collect
from art_s2o.evaluation.subject import Subject, examined
from art_s2o.network import as_logits, fed, fingerprint, split_normalization
from art_s2o.network.layers import Layer, called_layers, named_layers
from art_s2o.s2o import measures
from art_s2o.s2o.laplace import MAX_FEATURES
from art_s2o.statistics import bound, kronecker, sampling
from art_s2o.statistics.curvature import output_factors
from art_s2o.statistics.lipschitz import NotApplicable, growth
from art_s2o.statistics.result import LayerStatistics, StatisticsSetup, WeightStatistics
from art_s2o.support.hardware import DeviceLike
from art_s2o.support.randomness import seeded
from art_s2o.threat import Bounds, Eps, NormLike, ThreatModel

ESTIMATORS = ("laplace", "sampling")
_GROUP_VALUES = 2**27
_HEAT_MAP_SIDE = 48
_SAMPLER_BATCH = 16

Layers = Mapping[str, Layer]


def _groups(layers: Layers) -> list[Layers]:
    """The layers in groups whose input factors together take about half a gigabyte."""
    groups: list[dict[str, Layer]] = [{}]
    values = 0
    for name, layer in layers.items():
        size = getattr(layer, "groups", 1) * layer.weight[0].numel() ** 2
        if groups[-1] and values + size > _GROUP_VALUES:
            groups, values = [*groups, {}], 0
        groups[-1][name], values = layer, values + size
    return list(groups)


def _describe(
    layer: Layer, pair: Iterable[Tensor], features: measures.Measures, known: Sequence[Tensor] = (), **sampler: Any
) -> LayerStatistics:
    inputs, outputs = pair
    heat_map = inputs[0, :_HEAT_MAP_SIDE, :_HEAT_MAP_SIDE].round(decimals=3).tolist()
    norms = kronecker.norms(inputs, outputs, known)
    return LayerStatistics(*norms, *features, [len(layer.weight), inputs.shape[-1]], heat_map, **sampler)


def _describe_factors(layer: Layer, inputs: Tensor, outputs: Tensor) -> LayerStatistics:
    factor = measures.Factor(inputs)
    features = factor.measure()
    pair, log_determinants = zip(factor.implied, measures.Factor(outputs).implied, strict=True)
    return _describe(layer, pair, features, log_determinants)


def _laplace(model: nn.Module, layers: Layers, batches: Sequence[Tensor]) -> Iterator[tuple[str, LayerStatistics]]:
    curvature = output_factors(model, layers, batches)
    for group in _groups(layers):
        factors = measures.input_factors(model, group, batches)
        for name in group:
            yield name, _describe_factors(layers[name], factors.pop(name), curvature[name])


def _chain(model: nn.Module, group: Layers, x: Tensor, y: Tensor, steps: int, threshold: float) -> sampling.Chain:
    keys = {id(parameter): key for key, parameter in model.named_parameters()}
    if any(id(layer.weight) not in keys for layer in group.values()):
        raise ValueError("the sampler cannot move a weight that is computed on the fly; use the laplace estimator")
    weights = [layer.weight for layer in group.values()]
    scales = [float(weight.square().mean().sqrt()) or 1.0 for weight in weights]
    like = [
        w.reshape(getattr(layer, "groups", 1), -1, w[0].numel())
        for w, layer in zip(weights, group.values(), strict=True)
    ]

    def loss(shifts: sampling.Shifts, rows: Tensor) -> Tensor:
        moved = {
            keys[id(w)]: w.add(u.reshape(w.shape), alpha=s) for w, u, s in zip(weights, shifts, scales, strict=True)
        }
        return functional.cross_entropy(
            as_logits(torch.func.functional_call(model, moved, fed(model, x[rows]))), y[rows]
        )

    def gradient(shifts: sampling.Shifts, rows: Tensor) -> tuple[Tensor, ...]:
        leaves = [shift.detach().requires_grad_() for shift in shifts]
        return torch.autograd.grad(loss(leaves, rows), leaves, materialize_grads=True)

    zeros, fixed = [torch.zeros_like(tensor) for tensor in like], torch.randperm(len(x))[: 4 * _SAMPLER_BATCH]

    def curvature(shifts: sampling.Shifts) -> sampling.Shifts:
        rows = torch.randperm(len(x))[:_SAMPLER_BATCH]
        return torch._foreach_sub(gradient(shifts, rows), gradient(zeros, rows))

    start = float(loss(zeros, fixed))
    return sampling.Chain(
        like, curvature, lambda shifts: float(loss(shifts, fixed)) - start, steps, threshold, min(0.2, 20 / steps)
    )


def _sampled(
    model: nn.Module, layers: Layers, batches: Sequence[Tensor], y: Tensor, epochs: float, threshold: float
) -> Iterator[tuple[str, LayerStatistics]]:
    x, groups = torch.cat(list(batches)), _groups(layers)
    steps = max(sampling.FEWEST_STEPS, round(epochs * len(x) / (2 * _SAMPLER_BATCH * len(groups))))
    for group in groups:
        features = {name: measures.measure(f) for name, f in measures.input_factors(model, group, batches).items()}
        chain = _chain(model, group, x, y, steps, threshold)
        moments = chain.run()
        if len(chain.kept) < 3:
            raise ValueError(
                f"the sampler kept {len(chain.kept)} of {chain.proposed} points; raise threshold or epochs"
            )
        for name, like in zip(group, chain.like, strict=True):
            inputs, outputs = (kronecker.to_correlation(c, measures.DAMPING) for c in chain.control(like).finish())
            floor = kronecker.norms(inputs, outputs)
            pair = (kronecker.to_correlation(covariance, measures.DAMPING) for covariance in moments.pop(0).finish())
            rate = len(chain.kept) / chain.proposed
            yield (
                name,
                _describe(layers[name], pair, features[name], acceptance_rate=rate, noise_floor=floor.frobenius),
            )


def _log_odds(logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy is softplus of this."""
    return logits.scatter(1, y[:, None], -torch.inf).logsumexp(1) - logits.gather(1, y[:, None])[:, 0]


def _log_gradient_floor(subject: Subject, batches: Sequence[Tensor], labels: Sequence[Tensor]) -> float:
    floors = []
    for x, y in zip(batches, labels, strict=True):
        gradient, logits = input_gradient(subject.quick, _log_odds, x, y)
        floors.append(
            float((functional.logsigmoid(_log_odds(logits, y)) + gradient.flatten(1).norm(dim=1).log()).min())
        )
    return min(floors)


def weight_statistics(
    model: Model,
    x: Data,
    y: ArrayLike | None = None,
    *,
    eps: Eps,
    norm: NormLike = "Linf",
    bounds: Bounds | None = None,
    mask: ArrayLike | None = None,
    estimator: str = "laplace",
    layers: str | Sequence[str] | None = None,
    samples: int | None = 2048,
    batch_size: int = 16,
    steps: int = 10,
    epochs: float = 10,
    threshold: float = 0.05,
    training_samples: int | None = None,
    margin: float = 1.0,
    wrm_penalty: float = 1.0,
    device: DeviceLike = None,
    seed: int = 0,
) -> WeightStatistics:
    """The weight correlation of each Linear and Conv2d layer, on clean and adversarial data, and the bound's terms.

    ``model``, ``x``, ``y``, ``eps``, ``norm``, ``bounds``, ``mask`` and ``device`` are as in ``evaluate``.

    Args:
        estimator: ``"laplace"`` or ``"sampling"``.
        layers: Only these layers. The score needs them all.
        samples: Use at most this many, spread over the data.
        steps: Of the PGD attack that makes the adversarial data, and of PGM in the score.
        epochs: The sampler's budget for each kind of data, in passes over the samples.
        threshold: The sampler keeps weights whose loss is within this of the model's.
        training_samples: The score's m; the number of samples used if not given.
        margin: The score's gamma.
        wrm_penalty: The score's lambda for WRM.
    """
    if estimator not in ESTIMATORS:
        raise ValueError(f"estimator must be 'laplace' or 'sampling', not {estimator!r}")
    if not min(batch_size, 1 if samples is None else samples, epochs, threshold, margin, wrm_penalty) > 0:
        raise ValueError("samples, batch_size, epochs, threshold, margin and wrm_penalty must be above zero")
    threat = ThreatModel(eps, norm, bounds_of(model, bounds), mask)
    with seeded(seed), examined(model, device, float32=True) as subject:
        data = collect(x if y is None else (x, y), None, samples).spaced(samples)
        threat = threat.for_any(next(data.blocks(1))[0])
        attack = PGD(**threat.arguments, steps=steps, seed=seed)
        clean = [as_inputs(part, threat, subject.device).clone() for part, _ in data.blocks(batch_size)]
        for part in clean:
            threat.check(part)
        subject.meet(clean[0])
        labels = as_labels(data.y, subject.num_classes, len(data)).to(subject.device)
        every = called_layers(subject.model, clean[0])
        chosen = _choose(subject.model, every, layers)
        adversarial = [attack.run(subject.quick, *batch) for batch in zip(clean, labels.split(batch_size), strict=True)]
        found: dict[str, dict[str, LayerStatistics]] = {name: {} for name in chosen}
        for stream, batches in (("clean", clean), ("adversarial", adversarial)):
            if estimator == "laplace":
                results = _laplace(subject.model, chosen, list(map(subject.prepared.arrange, batches)))
            else:
                results = _sampled(subject.model, chosen, batches, labels, epochs, threshold)
            for name, statistics in results:
                found[name][stream] = statistics
        setup = StatisticsSetup(
            estimator=estimator,
            samples=len(data),
            threat=str(threat),
            seed=seed,
            weights_fingerprint=fingerprint(subject.model),
        )
        try:
            if chosen.keys() != every.keys():
                raise NotApplicable("it needs the statistics of every layer")
            reach = growth(subject.model, every, clean[0])
        except NotApplicable as reason:
            return WeightStatistics(
                found, {name: bound.Score(not_applicable=str(reason)) for name in bound.ATTACKS}, None, {}, setup
            )
        streams: list[Any] = [list(layer.values()) for layer in found.values()]
        terms = bound.Terms(
            log_product=reach.log_product,
            log_partial_sums=reach.log_partial_sums,
            stable_ranks=sum(
                float(every[name].weight.norm() / value) ** 2 for name, value in reach.spectral_norms.items()
            ),
            log_gradient_floor=_log_gradient_floor(subject, clean + adversarial, 2 * labels.split(batch_size)),
            input_norm=max(float(part.flatten(1).norm(dim=1).max()) for part in clean),
            radius=max(member.eps * member.norm.reach(clean[0]) for member in threat.members),
            samples=training_samples or len(data),
            spread=sum(map(bound.spread, streams)),
            independent_spread=sum(math.sqrt(side) for pair in streams for side in pair[0].shape),
            log_determinant=sum(bound.log_determinant_floor(pair, math.prod(pair[0].shape)) for pair in streams),
        )
    score = partial(
        bound.score, terms=terms, steps=steps, step_share=attack.step_share, penalty=wrm_penalty, margin=margin
    )
    return WeightStatistics(found, {name: score(name) for name in bound.ATTACKS}, terms, reach.spectral_norms, setup)


def _choose(model: nn.Module, called: Layers, names: str | Sequence[str] | None) -> Layers:
    layers = (
        called
        if names is None
        else named_layers(split_normalization(model)[0], [names] if isinstance(names, str) else names)
    )
    if not layers or not layers.keys() <= called.keys():
        raise ValueError(
            f"the forward pass does not call {min(layers.keys() - called.keys(), default='any Linear or Conv2d layer')}"
        )
    for name, layer in layers.items():
        if layer.weight[0].numel() > MAX_FEATURES:
            raise ValueError(
                f"layer {name!r} has over {MAX_FEATURES} inputs, which is the limit; choose others with layers="
            )
    return layers
