"""The error of each printed approximation beside that of our default: the last table of docs/measurements/papers.md.

The reference is integration over a fine grid, or 20,000 seeded samples of each of 200 random cases.
"""

import math
from itertools import combinations

import torch

from ap2zoo.moments import activations, categorical, maxima, pooling, printed
from ap2zoo.moments.base import Moments
from ap2zoo.ops.maxout import maxout

CASES, SAMPLES = 200, 20_000


def table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def integrated(function, x):
    grid = (torch.arange(-16_000, 16_000) + 0.5) / 2000
    weights = (-grid.square() / 2).softmax(0)
    values = function(x.mean[..., None] + x.variance.sqrt()[..., None] * grid)
    mean = values @ weights
    return Moments(mean, (values - mean[..., None]).square() @ weights)


def one_unit():
    def sweep(std):
        mean = torch.linspace(-4, 4, 161)[None] * max(std, 1)
        return Moments(mean, torch.full_like(mean, std**2))

    def worst(truth, *found):
        return [f"{(values - truth).abs().max():.4f}" for values in found]

    x = sweep(1)
    rows = {
        "ReLU's variance over σ²: (24), (25)": worst(
            integrated(torch.relu, x).variance,
            maxima.leaky_relu(x).variance,
            printed.shortcut_leaky_relu(x).variance,
        ),
        "a step's mean: Φ(μ/σ), S(μσ_S/σ)": worst(
            integrated(lambda t: (t > 0).double(), x).mean,
            *(categorical.heaviside(x, paper=paper).mean for paper in (False, True)),
        ),
    }
    for std in (1, 3, 10):
        x = sweep(std)
        rows[f"a binary unit's mean at σ = {std}: quadrature, (9)"] = worst(
            integrated(torch.sigmoid, x).mean,
            activations.integrate(torch.sigmoid, x).mean,
            categorical.logistic_sigmoid_mean(x),
        )
    table("largest error over all μ", ["default", "`paper`"], rows)


def cases(units, spread):
    """Means from N(0, spread²), and standard deviations from 0.5 to 2, evenly in the logarithm."""
    return Moments(spread * torch.randn(CASES, units), (4 ** torch.rand(CASES, units) / 2).square())


def sampled(function, x, roots=None):
    """`roots` give each case's units their correlation."""
    results = []
    for case, (mean, variance) in enumerate(zip(x.mean, x.variance, strict=True)):
        noise = torch.randn(SAMPLES, len(mean), dtype=torch.float32).double()
        values = function(mean + variance.sqrt() * (noise if roots is None else noise @ roots[case].T))
        results.append((values.mean(0), values.var(0)))
    return Moments(*map(torch.stack, zip(*results, strict=True)))


def std_error(variance, truth):
    return f"{(variance.sqrt() - truth.variance.sqrt()).abs().sum() / truth.variance.sqrt().sum():.3f}"


def uncentred(x):
    """(15) exactly as printed."""
    others = (x.variance.sum(1, keepdim=True) - x.variance) / (x.mean.shape[1] - 1)
    return (x.mean / ((x.variance + others) / categorical.LOGISTIC_VARIANCE).sqrt()).softmax(1)


def choices():
    rows, spreads = {}, {}
    for units in (3, 10):
        x = cases(units, 2)
        hard = sampled(lambda t: (t == t.amax(1, keepdim=True)).double(), x)
        soft = sampled(lambda t: t.softmax(1), x)
        for name, truth, noisy in (("argmax", hard, x), ("softmax", soft, categorical.with_gumbel_noise(x))):
            found = [categorical.log_argmax(noisy, 1, paper=paper).exp() for paper in (False, True)]
            found.append(uncentred(noisy._replace(mean=noisy.mean + 10)))
            found.append(x.mean.softmax(1) if name == "softmax" else x.mean == x.mean.amax(1, keepdim=True))
            distances = ((q.double() - truth.mean).abs().sum(1).mean() / 2 for q in found)
            rows[f"{name} of {units}"] = [f"{distance:.3f}" for distance in distances]
        ours = categorical.softmax(x, 1)
        one_hot = ours.mean * (1 - ours.mean)
        spreads[f"softmax of {units}"] = [std_error(ours.variance, soft), std_error(one_hot, soft)]
    columns = ["(13), default", "(15) centred, `paper`", "(15), 10 added to all means", "AP1"]
    table("total variation distance", columns, rows)
    table("error of the standard deviations", ["ours", "q(1 − q)"], spreads)


def errors(found, truth):
    mean = f"{(found.mean - truth.mean).abs().sum() / truth.variance.sqrt().sum():.3f}"
    return mean if found.variance is None else f"{mean}, {std_error(found.variance, truth)}"


def units_of(x):
    return [Moments(*unit) for unit in zip(x.mean.T, x.variance.T, strict=True)]


def one_shot_normal_mean(x, axis):
    """(30): the counterpart of (20) for normal units. The paper gives no variance to go with it."""
    q = categorical.log_argmax(x, axis).exp()
    density = activations.normal_pdf(torch.special.ndtri(q.clamp(1e-6, 1 - 1e-6)))
    return (q * x.mean + activations.floored_std(x) * density).sum(axis)


def independent_maxima():
    rows = {}
    for units in (2, 4, 9):
        x = cases(units, 1)
        truth = sampled(lambda t: t.amax(1), x)
        found = [pooling.max_of(units_of(x)), printed.one_shot_maximum(x, 1)]
        found += [Moments(one_shot_normal_mean(x, 1)), Moments(x.mean.amax(1))]
        rows[f"{units} units"] = [errors(moments, truth) for moments in found]
    table("maximum of", ["tree of (18), default", "(20, 21), `paper`", "(30)", "AP1"], rows)


def correlated_maxima():
    rows = {}
    for units in (2, 4):
        x = cases(units, 1)
        # Each piece is a random mixture of 16 inputs, plus one that all pieces share: correlations near 0.5.
        roots = torch.randn(CASES, units, 16) + torch.randn(CASES, 1, 16)
        roots = roots / roots.norm(dim=2, keepdim=True)
        correlation, std = roots @ roots.mT, x.variance.sqrt()
        truth = sampled(lambda t: t.amax(1), x, torch.linalg.cholesky(correlation))
        pairs = {
            (i, j): correlation[:, i, j] * std[:, i] * std[:, j] for i, j in combinations(range(units), 2)
        }
        found = [maxout(units_of(x), pairs), pooling.max_of(units_of(x)), printed.one_shot_maximum(x, 1)]
        rows[f"{units} pieces"] = [errors(moments, truth) for moments in found]
    table("maxout of", ["(18) with covariances, default", "(18) without", "(20, 21)"], rows)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    for part in (one_unit, choices, independent_maxima, correlated_maxima):
        part()
    print(
        f"\nThe samples' own error is about {math.sqrt(2 / math.pi / SAMPLES):.3f} of a standard deviation."
    )
