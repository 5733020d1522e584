"""The web page and /docs, in headless Chromium."""

import base64
import csv
import io
import json
import re
import shutil
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from ap2serve.bundle.files import resolve
from ap2serve.text import spreadsheet_cell
from tests.serve.helpers import BUNDLE, SAMPLE_FILES, SAMPLES, copy_bundle, encoded, in_fourteen_bits, serving
from tests.serve.houses import HOUSES
from tests.serve.http.browser import PHONE, percent

FIXTURES = Path(__file__).parents[2] / "fixtures"
ZOO = ("cifar10", "fashion-mnist", "mnist")
MARKUP = "<img src=x onerror=alert(1)>"
TROUSER, DOUBTFUL_BAG = 1, 8
OLD_PICTURE = (FIXTURES / "bundle-v1/picture.png").read_bytes()

at_both_speeds = pytest.mark.parametrize("slow", [False, True], ids=["quick", "slow"])


def edited(source, target, edit):
    shutil.copytree(source, target)
    manifest = json.loads((target / "manifest.json").read_text("utf-8"))
    edit(manifest)
    (target / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """The whole zoo, and one model of each other kind."""
    folder, old = tmp_path_factory.mktemp("zoo"), FIXTURES / "bundle-v1/1"
    bundles = {name: resolve(name) for name in ZOO} | {"old": old, "tags": FIXTURES / "multilabel-v2/1"}
    bundles["houses"] = HOUSES
    for name, bundle in bundles.items():
        shutil.copytree(bundle, folder / name)
    edited(
        old, folder / "steady", lambda manifest: manifest["capabilities"].update(dropout=False, novelty=False)
    )
    edited(old, folder / "posterior", lambda manifest: manifest.update(noise="posterior"))
    with serving("--models", folder) as running:
        yield running


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """With a key and limits. Its model crops, and has names that look like markup."""
    manifest = json.loads((BUNDLE / "manifest.json").read_text("utf-8"))
    bundle = copy_bundle(
        tmp_path_factory.mktemp("guarded") / "2",
        name=MARKUP,
        classes=[f"{MARKUP}{k}" for k in range(10)],
        preprocessing=manifest["preprocessing"] | {"resize": 32},
        provenance={"expects": MARKUP},
    )
    limits = ("--max-samples", 50, "--max-error", 0.03, "--max-body-mb", 0.1)
    with serving("--models", bundle, *limits, key="secret") as running:
        yield running


def first_sample(model):
    return (resolve(model) / "sample-0.png").read_bytes()


@at_both_speeds
def test_every_zoo_model_opens_with_its_classes_samples_and_an_answer_of_its_own(visit, zoo):
    tab = visit(zoo)
    for model, expects in zip(ZOO, ("colour photo", "clothing", "digit, light on a black"), strict=True):
        if model != ZOO[0]:
            tab.pick(1).settle().switch(model)
        tab.expect_answer(zoo.predict(first_sample(model), model=model))
        expect(tab["#expects"]).to_contain_text(expects)
        classes = json.loads((resolve(model) / "manifest.json").read_text("utf-8"))["classes"]
        expect(tab["#known bdi"]).to_have_text(classes)
    tab.page.reload()
    expect(tab.settle()["#model"]).to_have_value("mnist")


@at_both_speeds
def test_the_decision_leads_and_each_number_is_explained(visit, server, expected):
    tab = visit(server).settle()
    tab.pick(TROUSER).expect_answer(expected[TROUSER])
    expect(tab["#decision"]).to_have_text("Accept this answer")
    expect(tab["#reason"]).to_contain_text("at most 2% of accepted answers are wrong")

    bag = expected[DOUBTFUL_BAG]
    tab.pick(DOUBTFUL_BAG).expect_answer(bag)
    expect(tab["#decision"]).to_have_text("Have a person check this")
    expect(tab["#confidence"]).to_contain_text("by AP2")
    expect(tab["#set bdi"]).to_have_text(["Bag"])
    expect(tab["#set p"]).to_contain_text(re.compile(f"95% .* an average.* {percent(bag['confidence'])}"))
    expect(tab["#novelty .value"]).to_have_text(percent(bag["novelty"]))
    expect(tab["#entropy p"]).to_contain_text("2.30 nats is a blind guess among the 10 classes")
    expect(tab["#information .value"]).to_have_text(f"{bag['mutual_information']:.2f} nats")
    expect(tab["#methods th"]).to_contain_text(["Class", "AP2", "Ordinary", "100 random runs"])
    cells = []
    for method in ("ap2", "ap1", "mc-100"):
        estimate = server.predict(SAMPLES[DOUBTFUL_BAG], method=method, seed=0)
        spread = f" ± {100 * estimate['variances'][8] ** 0.5:.1f}" if estimate["variances"] else ""
        cells.append(percent(estimate["probabilities"][8]) + spread)
    expect(tab["#classes tr:first-child td"]).to_have_text(cells)

    expect(tab["#rate option"]).to_have_text(["1%", "2%", "5%", "10%", "20%"])  # 0.5% is not certified
    tab["#rate"].select_option("20%")
    tab["#per-class"].check()
    asked = server.predict(SAMPLES[DOUBTFUL_BAG], max_error=0.2, coverage_per_class=True)
    assert asked["decision"] == "accept"
    expect(tab.settle()["#reason"]).to_contain_text("at most 20%")
    expect(tab["#set bdi"]).to_have_text(asked["prediction_set"])
    expect(tab["#set p"]).to_contain_text("each class's")


@at_both_speeds
def test_models_with_no_samples_no_decisions_or_another_kind_of_noise(visit, zoo):
    tab = visit(zoo, "/?model=fashion-mnist").settle().switch("old").settle()
    expect(tab["#empty"]).to_be_visible()
    for part in ("#verdict", "#seen", "#comparison", "#measures"):
        expect(tab[part]).to_be_hidden()
    expect(tab["#expects"]).to_contain_text("in greyscale, at 10×10")
    expect(tab["#known bdi"]).to_have_text(["across", "diagonal", "upright"])

    answer = zoo.predict(OLD_PICTURE, model="old")
    tab.upload("a.png", OLD_PICTURE).expect_answer(answer)
    assert (answer["confidence"] > 0.9, answer["unfamiliar"]) == (True, False)
    expect(tab["#decision"]).to_have_text("The model is confident")
    expect(tab["#undecided"]).to_contain_text("ap2 calibrate")
    expect(tab["#rates"]).to_be_hidden()
    expect(tab["#per-class"]).to_be_hidden()
    expect(tab["#legend"]).to_contain_text("(dropout)")
    expect(tab.switch("posterior").settle()["#legend"]).to_contain_text("last layer's weights")

    tab.switch("steady").expect_answer(zoo.predict(OLD_PICTURE, model="steady", method="ap1"))
    expect(tab["#confidence"]).to_contain_text("by AP1")
    tab["#noise"].fill("5")
    tab.expect_answer(zoo.predict(OLD_PICTURE, model="steady", input_variance=0.01))


def test_acting_during_a_slow_switch_leaves_nothing_of_the_wrong_model(visit, zoo):
    tab = visit(zoo, "/?model=fashion-mnist").settle().switch("mnist")
    for part in ("#verdict", "#seen", "#comparison", "#measures", "#known", "#samples"):
        expect(tab[part]).to_be_hidden()
    expect(tab["#waiting"]).to_be_visible()
    tab.release("samples?model=mnist")
    tab.switch("cifar10").awaited("samples?model=cifar10")
    tab.upload("mine.png", SAMPLES[2]).expect_answer(zoo.predict(SAMPLES[2], model="cifar10"))
    expect(tab["#caption"]).to_have_text("mine.png as the model sees it, at 32×32 pixels.")
    shown = tab["#samples img"].first.get_attribute("src")
    assert base64.b64decode(shown.partition(",")[2]) == first_sample("cifar10")

    tab.switch("mnist").awaited("samples?model=mnist")
    tab.switch("cifar10").expect_answer(zoo.predict(SAMPLES[2], model="cifar10"))


def test_an_old_answer_fades_and_sampling_holds_nothing_up(visit, server, expected):
    tab = visit(server).settle().pick(2)
    tab.release("page/view")
    expect(tab["#caption"]).to_contain_text("sample-2.png")
    expect(tab["#waiting"]).to_be_visible()
    for part in ("#verdict", "#comparison table", "#entropy"):
        expect(tab[part]).to_have_css("opacity", "0.2")

    tab.pick(TROUSER).release("page/view")
    tab.release("method=ap2")
    expect(tab["#label"]).to_have_text("Trouser")
    expect(tab["#verdict"]).to_have_css("opacity", "1")
    expect(tab["#methods .mc-100"]).to_contain_text("waiting")
    tab.awaited("mc-100")

    busy = {"error": "The queue for mc-N is full."}
    with tab.replying(re.compile("mc-100"), lambda route: route.fulfill(status=503, json=busy)):
        tab.pick(3).expect_answer(expected[3])
    expect(tab["#legend"]).to_contain_text(busy["error"])


@at_both_speeds
def test_by_keyboard_and_under_noise_each_number_describes_what_its_caption_says(visit, server, expected):
    tab = visit(server).settle()
    tab["#file"].focus()
    for key in ("Tab", "Tab", "Enter"):
        tab.page.keyboard.press(key)
    tab.expect_answer(expected[1])
    for key in ["Tab"] * (len(SAMPLES) - 1) + ["End"]:
        tab.page.keyboard.press(key)
    upside_down = encoded(Image.open(SAMPLE_FILES[1]).rotate(180))
    tab.expect_answer(server.predict(upside_down))

    for key in ("Tab", "End"):
        tab.page.keyboard.press(key)
    tab.expect_answer(server.predict(upside_down, input_variance=0.03))  # the most that is fitted
    expect(tab["#caption"]).to_contain_text("AP1 and novelty judge this draw")
    shown = base64.b64decode(tab["#view"].evaluate("canvas => canvas.toDataURL()").partition(",")[2])
    clean, noisy = (
        np.asarray(Image.open(io.BytesIO(png)).convert("L")) / 255 for png in (upside_down, shown)
    )
    assert (noisy - clean)[clean == 0].mean() == pytest.approx(np.sqrt(0.03 / 2 / np.pi), rel=0.4)
    plain = server.predict(shown, method="ap1")
    expect(tab["#novelty .value"]).to_have_text(percent(plain["novelty"]))
    tab["#more"].click()
    assert sorted(tab["td.ap1"].all_inner_texts()) == sorted(map(percent, plain["probabilities"]))
    expect(tab["#decision"]).to_have_text(
        re.compile("Do not trust" if plain["unfamiliar"] else "No decision")
    )
    expect(tab["#set p"]).to_contain_text("not fitted for pixel noise")


@at_both_speeds
def test_the_key_form_is_plain_and_loses_neither_the_file_nor_the_key(visit, guarded):
    tab = visit(guarded).settle()
    expect(tab["#key"]).to_be_focused()
    expect(tab.page.get_by_role("alert")).to_have_count(0)
    expect(tab.upload("early.png", SAMPLES[3]).settle()["#kept"]).to_contain_text("early.png")
    for wrong in ("guess", "ключ"):
        tab.give_key(wrong).settle()
        expect(tab.page.get_by_role("alert")).to_have_text(
            "That key was not accepted. Check it and try again."
        )
    assert not re.search("Bearer|fetch", tab["body"].inner_text())
    tab.give_key(" secret ").expect_answer(guarded.predict(SAMPLES[3]))

    tab.page.reload()
    tab.expect_answer(guarded.predict(SAMPLES[0]))
    with tab.page.expect_navigation():
        tab["#forget"].click()
    expect(tab.settle()["#key-form"]).to_be_visible()


@at_both_speeds
def test_the_servers_limits_are_kept_and_names_stay_text(visit, guarded):
    tab = visit(guarded).settle().give_key("secret").settle()
    tab.upload(MARKUP, SAMPLES[TROUSER]).expect_answer(guarded.predict(SAMPLES[TROUSER]))
    expect(tab["#methods .mc-50"]).to_contain_text(re.compile(r"50 random runs[\d.]+ ms"))
    expect(tab["#rate"]).to_have_value("0.03")
    for part in ("#caption", "#expects", "#model", "#known", "#set", "#classes"):
        expect(tab[part]).to_contain_text(MARKUP)
    tab.upload(MARKUP, bytes(200_000)).settle()
    expect(tab["#error"]).to_contain_text(f"{MARKUP} is 0.2 MB; the limit is 0.1 MB")
    expect(tab["img[src=x]"]).to_have_count(0)


@at_both_speeds
def test_a_lost_server_is_named_and_trying_again_keeps_the_picture(visit, server, expected):
    tab = visit(server).settle()
    failures = {
        "cannot be reached": lambda route: route.abort("connectionrefused"),
        "answered with status 502": lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"),
        "Something other than ap2serve": lambda route: route.fulfill(body="<h1>Sign in</h1>"),
    }
    for sample, (words, failure) in enumerate(failures.items(), 1):
        with tab.replying(re.compile("page/predict"), failure):
            expect(tab.pick(sample).settle()["#error"]).to_contain_text(words)
        expect(tab["#verdict"]).to_be_hidden()
        tab["#retry"].click()
        tab.expect_answer(expected[sample])


@at_both_speeds
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (MARKUP, f"This server has no model called {MARKUP}."),
        ("houses", "The model houses takes rows of numbers, not images."),
    ],
    ids=["unknown", "regression"],
)
def test_a_link_to_a_model_that_cannot_be_shown_says_so(visit, zoo, name, cause):
    tab = visit(zoo, f"/?{urlencode({'model': name})}", PHONE).settle()
    expect(tab["#unknown"]).to_have_text(f"{cause} The page shows cifar10 instead.")
    tab.expect_on_screen("#unknown", "#decision")
    expect(tab.switch("mnist").settle()["#unknown"]).to_be_hidden()
    for path in ("/?model=mnist", "/?model=", "/"):
        expect(visit(zoo, path).settle()["#unknown"]).to_be_hidden()


def test_a_server_of_regression_models_and_one_that_has_stopped(visit):
    with serving("--models", HOUSES) as server:
        expect(visit(server).settle()["#error"]).to_contain_text("take rows of numbers")
        late = visit(server)
    expect(late.settle()["#error"]).to_contain_text("The server cannot be reached. Check that it is running")


@at_both_speeds
def test_on_a_small_phone_the_answer_is_in_sight_however_the_picture_comes(visit, server, expected):
    tab = visit(server, size=PHONE).settle()
    tab.expect_on_screen("#drop", "#samples", "#lead", "#view", "#noise")
    tab["#known"].scroll_into_view_if_needed()
    tab.upload("white.heic", encoded(Image.new("RGB", (64, 48), "white"), "HEIF")).settle()
    expect(tab["#decision"]).to_have_text("Do not trust this answer")
    tab.expect_on_screen("#lead")

    expect(tab.upload("notes.txt", b"no picture").settle()["#error"]).to_contain_text(
        "notes.txt is not an image"
    )
    tab.expect_on_screen("#error")
    for part in ("#verdict", "#seen", "#retry"):
        expect(tab[part]).to_be_hidden()

    events = ("DragEvent('drop', {dataTransfer: t})", "ClipboardEvent('paste', {clipboardData: t})")
    for k, event in enumerate(events, 1):
        script = "const t = new DataTransfer(); t.items.add(new File([new Uint8Array(bytes)], 'a.png'));"
        tab.page.evaluate(f"bytes => {{ {script} document.dispatchEvent(new {event}); }}", list(SAMPLES[k]))
        tab.expect_answer(expected[k])


@at_both_speeds
def test_a_multilabel_model(visit, zoo):
    tab = visit(zoo, "/?model=tags", PHONE).settle()
    expect(tab["#known-title"]).to_have_text("It looks for 3 labels")
    two, none = ((FIXTURES / f"multilabel-v2/{name}.png").read_bytes() for name in ("two", "none"))
    tab.upload("two.png", two).settle()
    expect(tab["#answer bdi"]).to_have_text(zoo.predict(two, model="tags")["labels"])
    expect(tab["#decision"]).to_have_text("The model is confident")
    expect(tab["#entropy p"]).to_contain_text("2.08 nats is a coin toss for each of the 3 labels")
    expect(tab["#set"]).to_be_hidden()
    expect(tab["#rates"]).to_be_hidden()
    tab.expect_on_screen("#lead")
    expect(tab.upload("none.png", none).settle()["#label"]).to_have_text("No label")


def as_a_thousand_classes(names):
    """Makes the built-in model's replies those of a large one, of which no bundle is small enough to keep."""

    def widen(route):
        reply = route.fetch().json()
        for info in reply.get("models", []):
            info.update(classes=names, lowest_max_error={"ap2": 0.35})
        for main in reply.get("predictions", []):
            for estimate in (main, *main["comparisons"].values()):
                estimate["probabilities"] = [0.0005] * 999 + [0.5005]
                estimate["variances"] = estimate["variances"] and [0.0] * 999 + [0.04]
            main.update(
                label=names[-1], confidence=0.5005, prediction_set=names[::-1][:300], unfamiliar=False
            )
        route.fulfill(json=reply)

    return widen


def test_a_thousand_classes_with_long_and_repeated_names(visit, server):
    names = [f"crane ({k})" for k in range(998)] + [
        "W" * 200,
        "great white shark, white shark, man-eater, " * 3,
    ]
    tab = visit(server, size=PHONE)
    with tab.replying(re.compile(r"/(models|page/predict)\?"), as_a_thousand_classes(names)):
        tab.page.reload()
        tab.settle()
    expect(tab["#label"]).to_have_text(names[-1])
    expect(tab["#decision"]).to_have_text("The model is unsure")
    expect(tab["#undecided"]).to_contain_text("can promise is 35.0%")
    tab.expect_on_screen("#lead")
    expect(tab["#known"]).to_contain_text(re.compile("1,000 classes.*and 990 more", re.DOTALL))
    expect(tab["#classes tr"]).to_have_count(5)

    tab["#set button"].click()
    expect(tab["#set bdi"]).to_have_count(300)
    tab["#set"].scroll_into_view_if_needed()
    tab.expect_on_screen("#set")
    tab["#search"].fill("CRANE (51")
    expect(tab["#shown"]).to_have_text("The likeliest 5 of 11.")
    tab["#more"].click()
    expect(tab["#classes th"]).to_have_text([name for name in names if name.startswith("crane (51")])


def test_nothing_is_promised_for_a_picture_that_is_turned_or_doubtfully_read(visit, guarded):
    tab = visit(guarded).settle().give_key("secret").settle().pick(TROUSER).settle()
    expect(tab["#decision"]).to_have_text("Accept this answer")
    tab["#rotation"].evaluate("slider => { slider.value = slider.step || 1; sliders.oninput(); }")
    expect(tab.settle()["#decision"]).to_have_text("No decision under rotation")
    expect(tab["#set p"]).to_contain_text("not fitted for rotation")
    expect(tab["#rates"]).to_be_hidden()

    tab.upload("scan.png", in_fourteen_bits(SAMPLE_FILES[TROUSER])).settle()
    expect(tab["#decision"]).to_have_text("Have a person check this")
    expect(tab["#reason"]).to_contain_text("lowest 14 of its 16 bits")
    expect(tab["#set .value"]).to_have_text("Not available")


def test_a_server_that_hangs_is_named(visit, server, expected):
    tab = visit(server).settle()
    tab.page.evaluate("() => { window.timers = []; window.setTimeout = (call) => timers.push(call); }")
    tab.pick(TROUSER).awaited("page/view")
    tab.page.evaluate("timers.forEach((call) => call())")
    expect(tab["#error"]).to_contain_text("The server does not answer")
    tab["#retry"].click()
    tab.expect_answer(expected[TROUSER])


def test_the_docs_work_with_their_own_values_and_with_an_upload(visit, server, expected):
    def execute():
        with tab.page.expect_response("**/predict*") as answered:
            tab.page.get_by_role("button", name="Execute").click()
        return answered.value.json()["predictions"][0]["label"]

    tab = visit(server, "/docs")
    tab.page.get_by_text("/predict", exact=True).first.click()
    assert execute() == "Trouser"
    tab[".body-param-content-type select"].select_option("multipart/form-data")
    tab.upload("a.png", SAMPLES[0], "input[type=file]")
    assert execute() == expected[0]["label"]


def test_every_example_in_the_docs_suits_the_models_in_service(zoo):
    for path, operations in zoo.get("/openapi.json").json()["paths"].items():
        if path.startswith("/review"):  # they need a store, and an image in it
            continue
        for verb, operation in operations.items():
            named = {one["name"]: one.get("example") for one in operation.get("parameters", ())}
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            assert zoo.client.request(verb, path.format(**named), json=body.get("example")).status_code == 200


@pytest.mark.parametrize("slow", [False])
def test_twenty_images_are_sorted_corrected_and_saved_as_text(visit, server):
    names = ['=HYPERLINK("x").png', " @a,b.png", "żółw\t.png", MARKUP, *(f"{k}.png" for k in range(15))]
    files = dict(zip(names, SAMPLES * 2, strict=False)) | {"-notes.txt": b"no picture"}
    answers = {name: server.predict(files[name], max_error=0.02) for name in names}
    accepted = [name for name in names if answers[name]["decision"] == "accept"]
    doubted = [name for name in names if name not in accepted]
    tab = visit(server, size=PHONE).settle()
    tab["#file"].set_input_files(
        [{"name": n, "mimeType": "image/png", "buffer": b} for n, b in files.items()]
    )
    expect(tab["#batch-title"]).to_have_text(
        f"20 images: {len(accepted)} accepted, {len(doubted)} left to review"
    )
    expect(tab["#to-review li > bdi"]).to_have_text(doubted)
    expect(tab["#unread li"]).to_contain_text(["-notes.txt"])
    tab.expect_on_screen("#batch-title", "#save")

    tab["#to-review select"].first.select_option("Coat")
    tab["#accepted select"].first.select_option("Sandal")
    expect(tab["#batch-title"]).to_contain_text(f"{len(doubted) - 1} left")
    tab.page.once("dialog", lambda dialog: dialog.dismiss())
    tab.pick(0)  # would lose the corrections
    with tab.page.expect_download() as download:
        tab["#save"].click()
    rows = list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    assert [row["name"] for row in rows] == [spreadsheet_cell(name).replace("\\t", "\\x09") for name in files]
    wanted = dict.fromkeys(files, ("", "")) | {name: (answers[name]["label"], "model") for name in accepted}
    wanted |= {doubted[0]: ("Coat", "person"), accepted[0]: ("Sandal", "person")}
    assert [(row["label"], row["labelled_by"]) for row in rows] == list(wanted.values())


@pytest.mark.parametrize("slow", [False])
def test_the_promise_can_be_about_one_class(visit, server):
    tab = visit(server).settle().pick(TROUSER).settle()
    tab["#among"].select_option("Shirt")
    tab.settle()["#rate"].select_option("0.1")
    assert server.predict(SAMPLES[TROUSER], max_miss="Shirt:0.1")["decision"] == "accept"
    expect(tab["#reason"]).to_contain_text(
        "on, at most 10% of the Shirt images are accepted under another label"
    )
