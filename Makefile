# Each target sets up all that it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
WORKERS ?= 4
BIN = $(VENV)/bin
# More workers than cores, since many tests wait for a server or a subprocess.
PYTEST = $(BIN)/pytest -q --numprocesses $(WORKERS) --dist worksteal
SCALED_TESTS = $(shell grep -rlw SCALE tests --include 'test_*.py')
SOURCES = setup.cfg pyproject.toml $(shell find ttlimit -name '*.py' -o -name '*.lua')

.PHONY: demo serve test test-all soak lint bench bench-once picture
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

serve: $(VENV)/with-example
	$(BIN)/python examples/service.py $(PORT)

# Every test, on a covering subset of the limiter classes and stores.
test: $(VENV)/with-test
	$(PYTEST) --reduced-matrix $(ARGS)

test-all: $(VENV)/with-test
	$(PYTEST) $(ARGS)

# The soak, seeded, fuzz and fault-injection tests, at many times their usual length.
soak: $(VENV)/with-test
	TTLIMIT_TEST_SCALE=100 $(BIN)/pytest -q -k soak $(SCALED_TESTS)
	TTLIMIT_TEST_SCALE=20 $(PYTEST) -k 'not soak' $(SCALED_TESTS)

lint: $(VENV)/with-test $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict ttlimit

bench: $(VENV)/with-test $(VENV)/with-bench
	$(BIN)/pytest -q benchmarks --benchmark-quiet --chart docs/speed.svg $(ARGS)

bench-once: $(VENV)/with-test $(VENV)/with-bench
	$(BIN)/pytest -q benchmarks --benchmark-disable

picture: $(VENV)/installed
	$(BIN)/python -m benchmarks.picture > docs/limiters.svg

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Not an editable install, whose import hook would distort the start-up benchmarks.
$(VENV)/installed: $(SOURCES) | $(BIN)/pip
	rm -rf build
	$(BIN)/pip install -q .
	touch $@

$(VENV)/with-%: setup.cfg | $(VENV)/installed
	$(BIN)/pip install -q '.[$*]'
	touch $@
