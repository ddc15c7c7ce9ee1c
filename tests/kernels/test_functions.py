import math
import shutil

import pytest
import torch

from trainkeel.kernels.library import GROUP, Library

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

X = torch.cat([torch.linspace(-45, 45, 9001), torch.tensor([-1e30, -200, 200, 1e30])])


def softplus(x):
    return torch.nn.functional.softplus(x, threshold=100) - math.log(2)


def slope_of(function):
    return lambda x: torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]


silu = torch.nn.functional.silu
#: Each expression in C, what it should be, and the relative and absolute errors that it may have.
FUNCTIONS = {
    "exponential(where(x > 0, -x, x))": (lambda x: (-x.abs()).exp(), 1e-6, 1e-13),
    "sigmoid(x).value": (torch.sigmoid, 1e-6, 1e-17),
    "swish(x).value": (silu, 1e-6, 2e-16),
    "swish(x).slope": (slope_of(silu), 0, 2e-6),
    "swish(x).bend": (slope_of(slope_of(silu)), 0, 2e-6),
    "shifted_softplus(x)": (softplus, 2e-7, 2e-7),
    "softplus_slope(shifted_softplus(x))": (torch.sigmoid, 0, 3e-7),
}


@pytest.mark.parametrize("expression", FUNCTIONS)
def test_a_function_over_the_whole_range_and_on_nan(expression, tmp_path):
    (source := tmp_path / "probe.c").write_text(f"""
        #include "functions.h"
        void probe(float *values, Int count) {{
            for (Int i = 0; i < count; i += LANES) {{
                Vector x = VECTOR(values + i);
                VECTOR(values + i) = {expression};
            }}
        }}""")
    values = torch.cat([X, torch.full((GROUP + 1,), math.nan)])
    Library(source).run("probe", values, len(X) + 1)
    function, rtol, atol = FUNCTIONS[expression]
    expected = function(X.double().requires_grad_())
    torch.testing.assert_close(values[: len(X)].double(), expected, rtol=rtol, atol=atol)
    assert values[len(X)].isnan()
