PYTHON ?= python3
CACHE ?= $(HOME)/.cache/tune-magics
WHEELS := $(CACHE)/wheels-with-images
BIN := .venv/bin
NODE := labextension/node_modules/.package-lock.json
# One thread each, or two workers on two cores would spend their time waiting for each other.
# The tests start hundreds of processes, which must not each compile the package again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal

# For development only. Users keep whatever torch their host has.
TORCH ?= torch==2.13.0
LLAMA := llama-cpp-python==0.3.38
# Halves the compile time where there is no prebuilt wheel, and decodes as fast.
LLAMA_CMAKE_ARGS ?= -DCMAKE_CXX_FLAGS_RELEASE=-O1

.PHONY: demo lab setup libraries llama-wheel test test-fast lint js docs test-tools

demo: setup
	$(BIN)/python notebooks/demo.py

lab: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab notebooks/01_quickstart.ipynb $(LAB_ARGS)

setup: .venv/.ready

# The compiled wheel is kept outside the checkout, so only the first set-up on a machine waits for it.
# Even an editable install copies the JupyterLab plugin, so a new build of it is installed again.
.venv/.ready: pyproject.toml labextension/prebuilt/package.json
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(MAKE) -j2 libraries llama-wheel
	$(BIN)/pip install --quiet --find-links "$(WHEELS)" $(subst ==,[server]==,"$(LLAMA)")
	$(BIN)/python -c "import llama_cpp.mtmd_cpp" || \
		$(BIN)/pip install --quiet --force-reinstall --no-deps --no-index --find-links "$(WHEELS)" $(LLAMA)
	touch $@

libraries:
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[documents,kaggle,dev]"

llama-wheel:
	ls "$(WHEELS)"/$(subst ==,-,$(subst -,_,$(LLAMA)))-*.whl 2>/dev/null || \
		MAKEFLAGS= CMAKE_ARGS="$(LLAMA_CMAKE_ARGS)" $(BIN)/pip wheel --no-deps --no-cache-dir --wheel-dir "$(WHEELS)" $(LLAMA)

$(NODE): labextension/package-lock.json
	cd labextension && npm ci --no-audit --no-fund

js: $(NODE)
	cd labextension && npm run build && npm run build:lab

docs: setup
	$(BIN)/python docs/generate.py

lint: setup $(NODE)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd labextension && npm run check

test-fast: setup
	$(PYTEST) -m "not slow"

test:
	$(MAKE) -j3 lint test-tools
	PATH="$(CURDIR)/$(BIN):$(CACHE)/ollama/bin:$$PATH" $(PYTEST) --durations=15

# Chromium, OpenSSH, Slurm, Ollama and llama-server. Where they cannot be installed, their tests skip and say so; in CI they fail.
test-tools:
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
		! command -v apt-get || [ "$$(id -u)" != 0 ] || \
		(apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core)
	test -x /usr/sbin/sshd -a -x /usr/sbin/slurmd || ! command -v apt-get || [ "$$(id -u)" != 0 ] || \
		(apt-get update -qq && apt-get install -y -qq --no-install-recommends \
			openssh-server openssh-client slurmctld slurmd slurm-client)
	command -v ollama || test -x "$(CACHE)/ollama/bin/ollama" || ! command -v micromamba || \
		micromamba create --quiet --yes --prefix "$(CACHE)/ollama" --channel conda-forge "ollama=*=cpu*"
	command -v llama-server || test -x "$(CACHE)/llama.cpp/bin/llama-server" || ! command -v micromamba || \
		micromamba create --quiet --yes --prefix "$(CACHE)/llama.cpp" --channel conda-forge "llama.cpp=*=cpu*"
