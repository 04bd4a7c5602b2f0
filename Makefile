PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Two processes with one thread each, as most tests wait or use one core. Their workers start from bytecode.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal

.PHONY: install demo train train-agent test test-slow test-triton sweep lint bench gpu gpu-pack

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/developing: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@

demo: .venv/installed
	@rm -f out/demo.jsonl
	$(BIN)/rollstream run examples/prompts.jsonl -o out/demo.jsonl --model $(MODEL) --reference $(MODEL) \
		--chat -n 2 --max-tokens 24 --temperature 0.7 --seed 1
	@$(BIN)/python examples/show.py out/demo.jsonl

train: .venv/installed
	$(BIN)/rollstream train --model $(MODEL) --steps 12 --out out/train

train-agent: .venv/installed
	$(BIN)/rollstream train examples/shop.jsonl --agent examples/shop_agent.py:solve --model $(MODEL) \
		--max-tokens 10 --steps 12 --out out/train-agent

test: .venv/developing
	$(PYTEST)

test-slow: .venv/developing
	$(PYTEST) -m 'slow and not gpu and not engines and not triton'

# A CUDA build of torch brings the Triton that it needs, so constraints.txt pins none.
test-triton: .venv/developing
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) triton==3.6.0
	$(PYTEST) tests/triton -m triton

sweep: .venv/developing
	$(BIN)/python -m tests.sweep

lint: .venv/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

gpu: .venv/developing
	$(BIN)/python -m benchmarks.gpu $(ARGS)

gpu-pack:
	$(PYTHON) -m benchmarks.gpu.wheels wheels $(ARGS)
