"""The advice as tables. They are made from its plain values, so the JSON holds all that they show."""

from ap2zoo.evaluation.advice import Fields
from ap2zoo.evaluation.intervals import shown
from ap2zoo.evaluation.tables import Table

_MOST_CLASSES = 20  # with more, only the weakest classes and the commonest confusions are listed


def advice_tables(advice: Fields) -> list[Table]:
    return [part(advice) for part in (_acceptance, _classes, _confusion, _mistakes, _aurocs)]


def _acceptance(advice: Fields) -> Table:
    rates = advice["acceptance"]
    rows = [["max_error", "accepted", "errors among them", "accepted in hindsight"]]
    rows += [
        [f"{rate['max_error']:g}", *(shown(rate[key]) for key in ("accepted", "errors", "in_hindsight"))]
        for rate in rates
    ]
    notes = [
        *[rate["refusal"] for rate in rates if rate["refusal"]][-1:],
        f"With every image accepted, {shown(advice['accuracy'])} are right. In brackets are 95% intervals.",
        "Hindsight is the best threshold on the confidence for these very images, and promises nothing.",
        *(
            f"A max_error of {rate['max_error']:g} does not hold on these images. Run `ap2 calibrate` on others "
            "like them."
            for rate in rates
            if rate["errors"] and rate["errors"]["low"] > rate["max_error"]
        ),
    ]
    return Table(f"What {advice['method']} can accept without review", rows, "\n".join(notes))


def _classes(advice: Fields) -> Table:
    classes = sorted((c for c in advice["classes"] if c["images"]), key=lambda c: c["recall"]["value"])
    kinds = list(advice["set_sizes"])
    rows = [["class", "images", "recall", "in its set", "with coverage_per_class"]]
    rows += [
        [c["name"], str(c["images"]), *(shown(c[key]) for key in ("recall", *kinds))]
        for c in classes[:_MOST_CLASSES]
    ]
    rows.append(["(classes in a set)", "", "", *(shown(advice["set_sizes"][kind], ".2f") for kind in kinds)])
    left = len(classes) - _MOST_CLASSES
    return Table("Each class, weakest first", rows, f"The JSON has the other {left}." if left > 0 else "")


def _confusion(advice: Fields) -> Table:
    names, pairs = [c["name"] for c in advice["classes"]], advice["confusion"]
    if len(names) > _MOST_CLASSES:
        mixed = sorted((p for p in pairs if p["true"] != p["predicted"]), key=lambda p: -p["images"])
        rows = [[p["true"], p["predicted"], str(p["images"])] for p in mixed[:_MOST_CLASSES]]
        return Table("The commonest confusions", [["true", "predicted", "images"], *rows])
    counts = {(p["true"], p["predicted"]): str(p["images"]) for p in pairs}
    rows = [[truth, *(counts.get((truth, guess), ".") for guess in names)] for truth in names]
    return Table("Confusion: true classes in rows, predicted ones in columns", [["", *names], *rows])


def _mistakes(advice: Fields) -> Table:
    mistakes = advice["mistakes"]
    rows = [["true", "predicted", "confidence", "file"]]
    rows += [[m["true"], m["predicted"], f"{m['confidence']:.4f}", m["file"] or "-"] for m in mistakes]
    note = "Check their labels first." if mistakes else "There are none."
    return Table("The most confident mistakes", rows, note, [m["picture"] for m in mistakes])


def _aurocs(advice: Fields) -> Table:
    methods = advice["error_auroc"]
    scores = dict.fromkeys(score for found in methods.values() for score in found)
    rows = [[score, *(shown(found.get(score), ".3f") for found in methods.values())] for score in scores]
    note = (
        "Each score is a way to rank the answers by doubt. 1 puts every error first, and 0.5 is chance.\n"
        "logit_margin and normalised_logit measure the label's lead before the softmax. "
        "ap1 is one plain pass with a temperature."
    )
    return Table("How well each score finds errors (AUROC)", [["score", *methods], *rows], note)
