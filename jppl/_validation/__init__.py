"""chex assertions on arrays, checks of static options, and conversion of arguments."""

from jppl._validation.assertions import (
    assert_array,
    assert_equal,
    assert_floats,
    assert_per_token,
    assert_scalar_result,
    assert_shape,
    assert_token_arguments,
    check_ids,
    check_targets,
)
from jppl._validation.conversion import (
    MAX_ID,
    ArrayInput,
    convert_argument,
    convert_array,
    convert_floats,
    convert_ids,
)
from jppl._validation.options import check_callable, check_integer, check_number

__all__ = [
    "MAX_ID",
    "ArrayInput",
    "assert_array",
    "assert_equal",
    "assert_floats",
    "assert_per_token",
    "assert_scalar_result",
    "assert_shape",
    "assert_token_arguments",
    "check_callable",
    "check_ids",
    "check_integer",
    "check_number",
    "check_targets",
    "convert_argument",
    "convert_array",
    "convert_floats",
    "convert_ids",
]
