import os
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from relgraph.core.runtime.jit import Vector, jit

CALLEE = """
from relgraph.core.runtime.jit import jit_inline

OFFSET = {offset}

@jit_inline
def scale_number(number):
    return {factor} * number
"""
CALLER = """
from callee import OFFSET, scale_number
from relgraph.core.runtime.jit import jit

@jit
def compute_result(number: int) -> int:
    return scale_number(number) + OFFSET

print(compute_result(10), sum(compute_result.stats.cache_hits.values()))
"""


class Polynomial(NamedTuple):
    coefficients: Vector
    offset: float


def test_cached_code_is_reused_until_a_function_or_constant_from_another_file_changes(tmp_path):
    caller_path = tmp_path / "caller.py"
    caller_path.write_text(CALLER)

    def get_result_and_cache_hits(factor, offset):
        (tmp_path / "callee.py").write_text(CALLEE.format(factor=factor, offset=offset))
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-B", caller_path], env=environment, text=True).split()

    assert get_result_and_cache_hits(2, 1) == ["21", "0"]
    assert get_result_and_cache_hits(2, 1) == ["21", "1"]
    assert get_result_and_cache_hits(3, 1) == ["31", "0"]
    assert get_result_and_cache_hits(3, 5) == ["35", "0"]


def test_a_named_tuple_takes_writable_arrays_and_any_number_but_no_other_dtype():
    @jit
    def evaluate_at_one(polynomial: Polynomial) -> float:
        return polynomial.coefficients.sum() + polynomial.offset

    coefficients = np.float32([1, 2])
    assert evaluate_at_one(Polynomial(coefficients, 4)) == 7
    assert coefficients.flags.writeable
    with pytest.raises(TypeError, match="No matching definition"):
        evaluate_at_one(Polynomial(np.float64([1, 2]), 4))
