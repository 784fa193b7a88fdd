# Each target builds the environment that it needs, under .venvs/.
#   PYTHON   the interpreter to build it from (3.15 or later)
#   ALSO     more for pip to install, such as torch
#   USE      an interpreter that has everything already; nothing is then installed
#   ARGS     passed on to the program
PYTHON ?= python3

demo: EXTRAS ?= hf
test test-long test-engine fuzz gpu: EXTRAS ?= test
lint: EXTRAS ?= test,lint
bench: EXTRAS ?= bench,hf

ENV = .venvs/$(shell echo '$(PYTHON) $(EXTRAS) $(ALSO)' | cksum | cut -d' ' -f1)
RUN = PYTHONPATH=.:tests:$$PYTHONPATH XLA_PYTHON_CLIENT_PREALLOCATE=false $(or $(USE),$(ENV)/bin/python)
# pytest-benchmark warns under xdist, and warnings are errors.
PYTEST = $(RUN) -m pytest -q -p no:benchmark -n auto --maxprocesses 12 --dist worksteal
ENGINE_TESTS = $(addprefix tests/,backends engine predictions stats)

define install
@test -n '$(USE)' || test $(ENV)/ready -nt pyproject.toml || { \
	echo "Installing jppl[$(EXTRAS)] in $(ENV)" && \
	$(PYTHON) -m venv $(ENV) && \
	$(ENV)/bin/pip install --quiet --no-compile --editable '.[$(EXTRAS)]' $(ALSO) && \
	touch $(ENV)/ready; } >&2
endef

.PHONY: demo test test-long test-engine fuzz lint bench gpu

demo:
	$(install)
	@$(RUN) -m jppl evaluate $(or $(ARGS),examples/passage.txt)

test:
	$(install)
	$(PYTEST) -m 'not long' $(ARGS)

test-long:
	$(install)
	$(PYTEST) -m long $(ARGS)

test-engine:
	$(install)
	$(PYTEST) -m 'not long' tests/kernels $(ENGINE_TESTS) $(ARGS)

# ARGS='--minutes 20' runs for longer, and ARGS='--seed N --cases 1' replays a failure.
fuzz:
	$(install)
	$(RUN) -m fuzz $(ARGS)

lint:
	$(install)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench:
	$(install)
	$(RUN) -m benchmarks $(ARGS)

# The kernel's tests come first, under a timeout, since a wrong barrier hangs. Autotuning would take
# most of the ten minutes. The benchmarks run even if another test fails.
gpu: export XLA_FLAGS += --xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0
gpu:
	$(install)
	timeout --signal KILL 180 env $(PYTEST) -m 'not long' tests/kernels/test_hopper.py
	$(PYTEST) -m 'not long' $(ENGINE_TESTS); tests=$$?; \
	$(RUN) -m benchmarks gpu --rounds 3 --processes 12 $(ARGS) && exit $$tests
