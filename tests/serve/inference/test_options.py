import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ap2serve.errors import OptionError
from ap2serve.inference.options import Options, as_text, parse_options


def test_case_spaces_and_blanks_do_not_matter():
    typed = {
        " Method": " MC-10 ",
        "compare": "AP1 , ap2,,ap1",
        "calibration": "None",
        "seed": " 7",
        "top_k": "",
    }
    clean = {"method": "mc-10", "compare": ["ap1", "ap2"], "calibration": "none", "seed": 7}
    options = parse_options(typed.items())
    assert options == parse_options(clean.items())
    assert (options.methods, options.samples, options.top_k) == (("mc-10", "ap1", "ap2"), 10, None)


def test_repeated_options():
    assert parse_options([("compare", "ap1"), ("compare", "mc-5")]).compare == ("ap1", "mc-5")
    assert parse_options([("seed", "3"), ("seed", 3)]).seed == 3
    with pytest.raises(OptionError, match="twice"):
        parse_options([("method", "ap1"), ("method", "ap2")])


def test_max_miss_is_read_alike_in_every_form():
    rates = {"tench, Tinca tinca": 0.05, "12:30": 1e-05, "7": 0.1}
    forms = [
        [rates],
        [as_text(rates)],
        [" tench, Tinca tinca : .05 ", "12:30:1e-5, 7:0.1,", "7:0.10"],
        [{"tench, Tinca tinca": "0.05", "12:30": 0.00001, 7: 0.1}],
    ]
    for values in forms:
        assert parse_options(("max_miss", value) for value in values).max_miss == rates
    assert not parse_options([("max_miss", {})]).decides


def test_an_unknown_option_gets_a_suggestion():
    with pytest.raises(OptionError, match="Did you mean top_k"):
        parse_options([("topk", "3")])


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "method": ["ap3", "mc", "mc-0", "mc--1", "mc-1.5", "mc-" + "9" * 5000, 2],
        "compare": ["ap1,nope", [1], ",".join(f"mc-{n}" for n in range(1, 10)), "," * 2000 + "nope"],
        "calibration": ["yes"],
        "seed": [-1, 2**53, 1.5, True],
        "input_variance": [-0.1, "nan", "inf", 2, "0,01"],
        "coverage": [0, 1, 95],
        "max_miss": [
            0.1,
            "0.1",
            "a",
            "a:5",
            "a:5%",
            "a:0,1",
            "a:0.1,b",
            "a:0.1,a:0.2",
            {"a": True},
            ["a:0.1"],
        ],
        "top_k": [0, "all"],
        "version": [0, "latest"],
    }.items(),
)
def test_a_bad_value_is_refused_by_its_name(name, values):
    for value in values:
        with pytest.raises(OptionError, match=f"^{name} must be .{{1,150}}$"):
            parse_options([(name, value)])


def test_every_option_that_changes_an_answer_keeps_requests_in_batches_apart():
    changes = {"method": "ap1", "compare": "ap1", "calibration": "none", "top_k": 1, "input_variance": 0.1}
    changes |= {"coverage": 0.9, "coverage_per_class": True, "max_error": 0.1, "embedding": True}
    changes |= {"max_miss": "a:0.1"}
    plain = parse_options([])
    keys = {plain.batch_key, *(parse_options([change]).batch_key for change in changes.items())}
    assert len(keys) == len(changes) + 1
    assert plain.model_copy(update={"max_error": 0.1}).batch_key in keys - {plain.batch_key}
    assert parse_options([("model", "mine"), ("version", 3), ("seed", 1)]).batch_key == plain.batch_key


def test_python_refuses_a_keyword_that_it_would_pass_over(predictor):
    with pytest.raises(TypeError, match="no option version"):
        predictor.predict(b"", version=1)


def test_a_seed_is_drawn_only_for_sampling():
    sampling = parse_options([("compare", "mc-2")])
    assert sampling.seeded().seed != sampling.seeded().seed
    assert parse_options([]).seeded().seed is None
    assert parse_options([("method", "mc-2"), ("seed", 0)]).seeded().seed == 0


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(list(Options.model_fields)), JSON)
def test_any_json_is_read_or_refused(name, value):
    try:
        assert parse_options([(name, value)]).methods
    except OptionError as error:
        assert name in str(error)
