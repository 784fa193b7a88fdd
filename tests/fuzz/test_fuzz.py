"""A seeded minute of the fuzzer. `make fuzz` runs it for longer, from any seed."""

import jax
import pytest

import jppl
from fuzz.cases import Case, PredictionSpec, Statistic, Transform, draw_case
from fuzz.check import check

QUICK, LONG = range(20), range(20, 44)


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(n, marks=pytest.mark.long) for n in LONG)])
def test_a_random_program_is_correct_or_rejected(seed):
    counts = check(draw_case(seed))
    assert counts["rejected"] or counts["numbers"] > counts["undecided"]


def test_an_infinite_nll_stays_infinite_in_the_last_lanes_of_a_loop():
    """Only this fusion has shown it: LLVM multiplied out a factor of `1 + 0`."""
    case = Case(
        30069,
        "token_stats",
        (Statistic("NLL", in_loss=True),),
        {"model": PredictionSpec("Probs", "bfloat16")},
        tokens=(20,),
        vocab=332,
        mask_dtype=None,
        has_targets=True,
        weighted=False,
        has_denominator=False,
        label_smoothing=0.0,
        z_loss=0.0,
        mapping=None,
        mesh="Explicit",
        vocab_shards=4,
        backend="reference",
        optimised=True,
        transform=Transform("grad", ("model.values",), checkpoint=False),
    )
    assert check(case, draws=range(40))["numbers"]


@pytest.mark.parametrize("invalid", ["NLL 0", "d model.values"])
def test_the_fuzzer_sees_an_error_in_the_fifth_digit(invalid, monkeypatch):
    def is_simple(case):
        plain = case.specs["model"].kind == "array" and case.specs["model"].dtype == "float32"
        trains = (
            case.transform.derivative == "grad" and not case.mesh and case.backend == "reference"
        )
        return plain and trains and case.function == "token_nll"

    def token_nll(*args, right=jppl.token_nll):
        nll = right(*args)
        constant = jax.lax.stop_gradient(nll)
        return nll + 5e-5 * (constant if invalid == "NLL 0" else nll - constant)

    monkeypatch.setattr(jppl, "token_nll", token_nll)
    with pytest.raises(AssertionError, match=f"`{invalid}` is wrong"):
        check(next(filter(is_simple, map(draw_case, range(10**4)))))
