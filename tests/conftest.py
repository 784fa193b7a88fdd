import jax
import pytest

from jppl._backends.selection import use_backend
from support import BACKENDS

ENGINE = {
    "validation",
    "predictions",
    "kernels",
    "stats",
    "backends",
    "sharding",
    "engine",
    "functions",
}


@pytest.fixture
def backend(request):
    """Runs the test on the default and both tuned back ends, or on those of its `backends` mark."""
    with use_backend(BACKENDS[request.param]):
        yield request.param


@pytest.fixture
def tiled():
    """Runs the test on the CPU's back end, with tiles that small inputs fill many of."""
    with use_backend(BACKENDS["cpu"]):
        yield


@pytest.fixture(autouse=True)
def _disable_optimizations(request):
    """Compiling takes most of the engine's tests' time, and LLVM's optimiser half of that.

    JAX's caches ignore this setting, so an `optimised` test must `jit` a function of its own.
    """
    is_unoptimized = request.path.parent.name in ENGINE and "optimised" not in request.keywords
    jax.config.update("jax_disable_most_optimizations", is_unoptimized)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        usual = ["default", "cpu", "accelerator"]
        metafunc.parametrize("backend", marker.args if marker else usual, indirect=True)


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): the back ends that a test runs on")
    config.addinivalue_line("markers", "optimised: fusion, rounding or speed matters, so LLVM runs")
