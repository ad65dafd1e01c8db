# Each target first sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet
VERSIONS = 2.11.0 2.13.0 newest

.PHONY: demo test trainers lint versions

demo: $(VENV)/.demo
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
		$(VENV)/bin/python -m pytest -n auto --dist loadfile $(ARGS)

# The slow trainers and models. DeepSpeed builds an extension with the ninja of this environment.
trainers: $(VENV)/.trainers
	PATH="$(abspath $(VENV))/bin:$$PATH" OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
		$(VENV)/bin/python -m pytest -m slow $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

versions: $(VERSIONS:%=torch-%)

torch-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --upgrade $(if $(filter newest,$*),torch,torch==$*)
	.venv-$*/bin/python -m pip install --quiet -e ".[test]"
	OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
		.venv-$*/bin/python -m pytest -n auto --dist loadfile $(ARGS)

$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0 -e .
	touch $@

# TorchRec asks for the CUDA build of fbgemm, and OpenVINO for a telemetry package, so they go in
# without their dependencies.
$(VENV)/.dev: $(VENV)/.demo
	$(PIP) -e ".[dev]"
ifeq ($(shell uname -s),Linux)
	$(PIP) torch==2.13.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 pyre-extensions iopath
	$(PIP) --no-deps torchrec==1.8.0 openvino==2026.5.1
endif
	touch $@

$(VENV)/.trainers: $(VENV)/.dev
	$(PIP) torch==2.13.0 -e ".[trainers]"
	touch $@
