"""Checks `max_error` and `coverage_per_class` of a zoo model over repeated splits. Exits with 1 if one fails.

The model runs once over its calibration and test images. Each split then repeats calibration's own code on
those outputs. The figures are in docs/measurements/promises.md.
"""

import click
import numpy as np

from ap2serve.backend.devices import choose_device
from ap2serve.bundle.files import DEFAULT_MODEL, resolve
from ap2serve.inference.options import parse_options
from ap2serve.inference.runtime import Runtime
from ap2serve.promises.conformal import class_limits, class_scores, threshold
from ap2serve.tasks import open_bundle
from ap2zoo.calibration.decisions import Outcomes, certify
from ap2zoo.data.sources import open_data
from ap2zoo.data.splits import split_by_class
from ap2zoo.evaluation.scoring import score
from ap2zoo.training.recipe import Recipe
from benchmarks.limits import Limits
from model_zoo.recalibrate import kept_back

HELD_OUT_SHARE, COVERAGE, MAX_ERRORS = 0.4, 0.95, (0.01, 0.02, 0.05)


def part(outcomes, rows):
    doubts = {name: values[rows] for name, values in outcomes.doubts.items()}
    return Outcomes(doubts, outcomes.wrong[rows], outcomes.familiar[rows])


def applied(rule, outcomes, max_error):
    """The share of the images that is accepted, and the share of those that is wrong."""
    if (limit := rule.threshold(max_error)) is None:
        return 0.0, 0.0
    accepted, errors = outcomes.counts(rule.score, limit)
    return accepted / len(outcomes.wrong), errors / max(accepted, 1)


def read_off_the_curve(seen, outcomes, max_error):
    """The errors under the loosest confidence threshold that kept the rate on the images seen."""
    thresholds = np.sort(seen.doubts["confidence"])
    accepted, errors = seen.counts("confidence", thresholds)
    limit = thresholds[errors <= max_error * accepted].max(initial=-np.inf)
    accepted, errors = outcomes.counts("confidence", limit)
    return errors / max(accepted, 1)


class Checks(Limits):
    def __init__(self, model, source, splits, threads):
        super().__init__()
        self.runtime = Runtime(open_bundle(resolve(model)), choose_device("cpu", threads))
        self.manifest, self.splits = self.runtime.manifest, splits
        data, recipe = open_data(source), self.manifest.provenance["recipe"]
        unseen = np.flatnonzero(kept_back(data.main, Recipe.model_validate(recipe)))
        calibration, test = (
            images.load(self.manifest.preprocessing, self.manifest.classes)
            for images in (data.main.take(unseen), data.test)
        )
        self.scores, self.labels = score(self.runtime, test, "ap2"), test.labels
        self.test = Outcomes.of(self.scores, self.labels)
        self.calibration = Outcomes.of(score(self.runtime, calibration, "ap2"), calibration.labels)
        self.calibration_labels = calibration.labels

    def acceptance(self):
        """The calibration images, split anew each time; measured on the test images. All splits share their luck."""
        halves = (
            split_by_class(self.calibration_labels, HELD_OUT_SHARE, seed) for seed in range(self.splits)
        )
        rules = [certify(*(part(self.calibration, rows) for rows in half)) for half in halves]
        print(f"  scores chosen: {sorted({rule.score for rule in rules})}")
        for max_error in MAX_ERRORS:
            accepted, errors = np.transpose([applied(rule, self.test, max_error) for rule in rules])
            median = np.median(accepted)
            print(
                f"  max_error {max_error}: median accepted {median:.1%} with {np.median(errors):.2%} errors; "
                f"above the rate in {np.mean(errors > max_error):.1%} of splits"
            )
            if max_error == 0.02 and self.manifest.name == DEFAULT_MODEL:
                self.check("at least 82% accepted at 0.02", median >= 0.82)

    def pooled(self):
        """Calibration and test images dealt out anew each time, so that both are fresh in each split."""
        ours, theirs = self.calibration, self.test
        doubts = {name: np.concatenate([ours.doubts[name], theirs.doubts[name]]) for name in ours.doubts}
        pool = Outcomes(doubts, *map(np.concatenate, zip(ours[1:], theirs[1:], strict=True)))
        random, cuts, found = (
            np.random.default_rng(0),
            [round(HELD_OUT_SHARE * len(ours.wrong)), len(ours.wrong)],
            [],
        )
        for _ in range(self.splits):
            held_out, fitting, test = (
                part(pool, rows) for rows in np.split(random.permutation(len(pool.wrong)), cuts)
            )
            rule = certify(fitting, held_out)
            found.append([applied(rule, test, max_error) for max_error in MAX_ERRORS])
        for max_error, (accepted, errors) in zip(MAX_ERRORS, np.transpose(found, (1, 2, 0)), strict=True):
            broken = np.mean(errors > max_error)
            text = f"max_error {max_error}: broken in {broken:.1%}; median accepted {np.median(accepted):.1%}"
            self.check(text, broken <= 0.05)

    def promise(self):
        """Calibration sets drawn from the test images with replacement, so that the true rate is known."""
        random = np.random.default_rng(0)
        for size in (400, 1500, 6000):
            draws = random.integers(len(self.labels), size=(self.splits, size))
            cut = round(HELD_OUT_SHARE * size)
            rules = [certify(part(self.test, rows[cut:]), part(self.test, rows[:cut])) for rows in draws]
            for max_error in MAX_ERRORS:
                accepted, errors = np.transpose([applied(rule, self.test, max_error) for rule in rules])
                naive = np.array(
                    [read_off_the_curve(part(self.test, rows), self.test, max_error) for rows in draws]
                )
                broken = np.mean(errors > max_error)
                self.check(
                    f"{size} images, max_error {max_error}: broken in {broken:.1%} (read off the curve: "
                    f"{np.mean(naive > max_error):.0%}); refused in {np.mean(accepted == 0):.0%}; "
                    f"median accepted {np.median(accepted):.1%}",
                    broken <= 0.05,
                )

    def classes(self):
        """The test images split into as many as calibration holds out, and the rest."""
        scores, count = class_scores(self.scores.probabilities), len(self.manifest.classes)
        own = scores[np.arange(len(scores)), self.labels]
        share = self.manifest.calibration.images["held_out"] / len(own)
        random, covered, next_covered, sizes = np.random.default_rng(0), [], [], []
        for seed in range(self.splits):
            rest, held_out = split_by_class(self.labels, share, seed)
            held_out = held_out[own[held_out].argsort()]
            limits = class_limits(own[held_out].tolist(), self.labels[held_out].tolist(), count, COVERAGE)
            sets = scores[rest] <= limits
            covered.append([sets[self.labels[rest] == k, k].mean() for k in range(count)])
            sizes.append(sets.sum(1).mean())
            if seed < 20:
                groups = (
                    [
                        *own[held_out][self.labels[held_out] == k],
                        random.choice(own[rest][self.labels[rest] == k]),
                    ]
                    for k in range(count)
                )
                next_covered.append([covered_in_turn(sorted(group)) for group in groups])
        means, errors = np.mean(covered, 0), np.std(covered, 0) / np.sqrt(self.splits)
        for name, mean, error in zip(self.manifest.classes, means, errors, strict=True):
            print(f"  {name}: {mean:.2%} ± {error:.2%}")
        print(
            f"  {np.mean(sizes):.3f} classes a set; a split's worst class, median {np.median(np.min(covered, 1)):.1%}"
        )
        # Chance can put those means on either side of the promise. This average has no such noise.
        worst = np.mean(next_covered, 0).min()
        self.check(
            f"with each image of a split left out in turn, the worst class has {worst:.2%}", worst >= COVERAGE
        )

    def shipped(self):
        """The bundle's own fits, on the test images."""
        if not (rule := self.manifest.calibration.decisions.get("ap2")):
            print("  It has none. Run `ap2 calibrate`.")
            return
        print(f"  score {rule.score}, lowest max_error {rule.lowest_max_error}")
        for max_error in MAX_ERRORS:
            print(
                "  max_error {}: {:.1%} accepted, {:.2%} errors".format(
                    max_error, *applied(rule, self.test, max_error)
                )
            )
        for per_class in (False, True):
            options = parse_options([("coverage_per_class", per_class)])
            sets = self.runtime.task.sets(self.scores.probabilities, "ap2", options)
            covered = {name: sets[self.labels == k, k].mean() for k, name in enumerate(self.manifest.classes)}
            worst = min(covered, key=covered.get)
            print(
                f"  per class {per_class}: {sets.sum(1).mean():.3f} classes a set; worst {worst}, {covered[worst]:.1%}"
            )


def covered_in_turn(ascending):
    return np.mean(
        [own <= threshold(ascending[:i] + ascending[i + 1 :], COVERAGE) for i, own in enumerate(ascending)]
    )


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--data", default="fashion-mnist", help="What the model was trained on, with its test split.")
@click.option("--splits", default=500)
@click.option("--threads", default=1)
def main(model, data, splits, threads):
    checks = Checks(model, data, splits, threads)
    for check in (checks.acceptance, checks.pooled, checks.promise, checks.classes, checks.shipped):
        print(check.__doc__)
        check()
    checks.exit()


if __name__ == "__main__":
    main()
