# test and lint need the four conda prefixes that ../../.ci/needs/pytorch.sh installs and exports.
# gpu-test needs only a PYTHON with PyTorch for CUDA, pip, setuptools and pytest.
PYTHON ?= python3

# The tests must not see the user's settings. The variables that name a tool are kept.
settings := SEGALLOC_% NCCL_% PYTORCH_% TORCH_% SLURM_% OMPI_% MASTER_% LOCAL_% RANK WORLD_SIZE XDG_%
unexport $(filter-out SEGALLOC_NCCL PYTORCH_NEWEST PYTORCH_OLDEST,$(filter $(settings),$(.VARIABLES)))

build := $(CURDIR)/build
tools = $(or $(PYTORCH_NEWEST),$(error PYTORCH_NEWEST is not set: see .ci/needs/pytorch.sh))/bin
offline := -q --no-index --no-deps --no-build-isolation --disable-pip-version-check

# $(call install,PYTHON,FOLDER) builds the wheel and installs it in FOLDER/site.
install = rm -rf $(build)/lib* $(build)/bdist* $(2)/wheel $(2)/site && $(1) -m pip wheel $(offline) -w $(2)/wheel . && \
	$(1) -m pip install $(offline) --root-user-action=ignore --target $(2)/site $(2)/wheel/*.whl

.PHONY: test lint gpu-test wheel shim-test-OLDEST shim-test-NEWEST python-test

# Every test that needs no GPU.
test: shim-test-OLDEST shim-test-NEWEST python-test

wheel:
	$(call install,$(tools)/python,$(build))

# ONLY=WORD runs the tests that have the word in their names.
shim-test-OLDEST shim-test-NEWEST: shim-test-%: wheel
	$(MAKE) -C tests/shim TORCH=$(PYTORCH_$*) CUDA=$(CUDA_$*) STDCXX=$(PYTORCH_NEWEST)/lib OUT=$(build)/$* \
		LIBRARY=$(build)/site/segalloc_torch/native/libsegalloc.so

python-test: shim-test-NEWEST
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
		HOME=$$folder TMPDIR=$$folder PYTHONPATH=$(build)/site $(tools)/pytest -q tests/cpu

lint:
	$(tools)/ruff check --config pyproject.toml . ../../bench/torch
	$(tools)/ruff format --check --config pyproject.toml . ../../bench/torch
	$(tools)/mypy

# From another folder, so that the tests import the wheel and not the sources.
gpu-test:
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && $(call install,$(PYTHON),$$folder) && \
		cd "$$folder" && PYTHONPATH=$$folder/site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest $(CURDIR)/tests/gpu
