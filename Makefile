# Each target makes the environment that it needs.
PYTHON ?= python3
PINNED := -c requirements/constraints.txt

# The oldest and the newest supported Python, and a free-threaded one, as conda-forge's packages.
# It has no torch for the last.
PYTHONS := 3.10 3.14 3.14t
CONDA_3.10 := python=3.10 pytorch-cpu=2.10
CONDA_3.14 := python=3.14 python-gil pytorch-cpu=2.10
CONDA_3.14t := python-freethreading=3.14

.PHONY: demo test lint test-frameworks test-tensorflow test-pythons pythons test-gpu test-wheel benchmarks

demo: .venv/ready
	.venv/bin/unstall demo

# Where Python may not write bytecode, each recorded program would compile unstall in its first wait.
test: lint
	.venv/bin/python -m compileall -q src
	.venv/bin/pytest --numprocesses 2 --dist worksteal -m 'not alone' --defer
	.venv/bin/pytest -m alone

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

test-frameworks: .venvs/frameworks/ready
	.venvs/frameworks/bin/pytest tests/frameworks --numprocesses 2 --dist loadfile -m 'not alone' --defer
	.venvs/frameworks/bin/pytest tests/frameworks -m alone

test-tensorflow: .venvs/tensorflow/ready
	.venvs/tensorflow/bin/pytest tests/tensorflow

test-pythons: pythons
	set -e; for version in $(PYTHONS); do \
		.venvs/python$$version/bin/python -m compileall -q src; \
		.venvs/python$$version/bin/pytest tests/interpreter $(wildcard tests/differential); \
	done

pythons: $(PYTHONS:%=.venvs/python%/ready)

# In your own environment, which has the CUDA build of torch.
test-gpu:
	$(PYTHON) -m pytest tests/gpu

# The demo, the C library and the page's assets, from a wheel that is installed and run outside the checkout.
test-wheel: .venv/ready
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	.venv/bin/python -m build --quiet --outdir "$$away"; \
	$(PYTHON) -m venv "$$away/venv"; \
	"$$away/venv/bin/pip" install --quiet $(PINNED) "$$(echo "$$away"/*.whl)[demo]"; \
	cd "$$away"; venv/bin/unstall demo > shown; cat shown; \
	grep -q '^Look first at blur (train.py:' shown; grep -q '^Predicted: .*blur' shown; grep -q '^Measured: ' shown; \
	venv/bin/unstall emulate workload=default --io -o out ++workload.workflow.generate_data=True ++workload.train.epochs=1 \
		++workload.reader.data_loader=builtin ++workload.train.computation_time=0 ++workload.evaluation.eval_time=0; \
	venv/bin/unstall report out --html out.html; grep -q 'File calls' out.html

benchmarks: .venvs/peers/ready
	set -e; for name in cases what_if stages overhead crossover scale gate tune memory following file_calls html_report traces; do .venvs/peers/bin/python benchmarks/$$name.py; done
	.venvs/peers/bin/python benchmarks/emulate.py $(if $(DLIO),--dlio $(DLIO))

.venv/ready: pyproject.toml requirements/constraints.txt $(wildcard src/unstall/capture/native/*.[ch])
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet $(PINNED) -e '.[demo,dev]'
	touch $@

.venvs/frameworks/ready: pyproject.toml requirements/frameworks.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r requirements/frameworks.txt -e .
	touch $@

.venvs/tensorflow/ready: pyproject.toml requirements/tensorflow.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r requirements/tensorflow.txt -e '.[formats]'
	touch $@

.venvs/peers/ready: pyproject.toml requirements/peers.txt requirements/constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PINNED) -r requirements/peers.txt -e '.[demo,formats,mpi,prometheus,s3]'
	touch $@

.venvs/python%/ready: pyproject.toml requirements/pythons.txt
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge pip $(CONDA_$*)
	$(@D)/bin/pip install --quiet --root-user-action ignore -r requirements/pythons.txt -e .
	touch $@
