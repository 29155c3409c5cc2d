PYTHON ?= python3
# The release of torch that the tests and figures are for. It is installed first, so that nothing else picks one.
# uv installs the rest: pip takes minutes to find releases that go together.
TORCH ?= torch==2.13.0
# The oldest releases that we support. They run on Python 3.10 and torch 2.5, whose CPU builds conda-forge has.
OLDEST = datasets==4.0.0 huggingface_hub==0.34.0 pyarrow==21.0.0 numpy==1.26.4 pandas==2.2.3 msgspec==0.19.0 \
	tenacity==9.0.0 cloudpickle==3.0.0 isal==1.7.0 zstandard==0.22.0 backports.zstd==1.0.0 fsspec==2025.3.0 \
	transformers==4.57.1 accelerate==1.4.0 trl==0.24.0 lightning==2.5.0.post0
# Pairs of Python and torch between those and the newest, each with the newest releases of all else.
MATRIX ?= 3.12-2.7.1 3.13-2.9.1
TEST_TOOLS = hypothesis pillow psutil pytest pytest-timeout pytest-xdist torchdata
# Without its dependencies, which would hold datasets back and bring CUDA. These are what its data code imports.
TORCHTITAN = torchtitan==0.4.0 grain==0.2.18 spmd_types==0.3.1 attn-gym==0.0.17 torch_remat==0.2.2 \
	torch_checkpointing==0.1.1 renderers==0.1.12 einops absl-py etils portpicker array_record protobuf \
	importlib_resources zipp
# Likewise: the makers' own writers of token files, and what those import.
TOKEN_WRITERS = megatron-core==0.16.1 datatrove==0.10.1 ai2-olmo-core==3.0.0 loguru humanize cached-path \
	dataclass-extensions bettermap
# In a folder of its own, since accelerate imports it wherever it is installed, which takes seconds.
DEEPSPEED = deepspeed==0.20.4 hjson msgpack py-cpuinfo
# The tests that another release of a library could break. They run again on the older releases.
CORE = tests/runtime/test_epochs.py tests/integrations tests/loader tests/distributed/test_ranks.py \
	tests/compatibility/test_recorded.py::test_a_late_state_goes_on_to_the_end_of_the_record \
	tests/hf/test_translation.py::test_each_method_gives_the_same_rows tests/hf/test_translation.py::test_parquet_options \
	tests/meaning/test_like_datasets.py tests/meaning/test_nothing_is_dropped.py \
	tests/hf/test_translation.py::test_images_are_decoded_as_datasets_decodes_them \
	tests/runtime/test_resume.py::test_each_format_gives_the_files_rows_and_resumes \
	tests/formats/test_files.py::test_a_bad_line_is_named_or_skipped \
	tests/storage/test_network.py::test_random_faults_and_a_resume_change_nothing
# The tests of make check. Between them they resume each format and each stage.
QUICK = tests/order tests/pipeline tests/checkpoint/test_state.py tests/runtime/test_epochs.py \
	tests/loader/test_drop_in.py tests/test_dataset.py tests/test_layout.py tests/test_testing.py \
	tests/hf/test_translation.py::test_each_method_gives_the_same_rows \
	tests/runtime/test_resume.py::test_each_format_gives_the_files_rows_and_resumes \
	tests/runtime/test_resume.py::test_each_stage_resumes_at_every_step
# make test gives each of these a process of its own, and one more to all other tests. The slowest come first.
# A process that has imported every framework and run a thousand tests takes ten times as long over each fork.
PARTS = storage compatibility distributed stages fairness formats integrations test_examples.py model changes meaning \
	test_docs.py loader habits runtime
# Three test processes keep two cores busy, since many tests wait for a timeout, a retry or another process.
JOBS ?= 3
# The tests fork thousands of times, which takes half as long if glibc keeps the heap in huge pages.
test test-newest test-oldest test-matrix: export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1
PYTEST = pytest -q -n $(JOBS) --dist worksteal

# Compiling every installed module takes minutes. Python compiles and keeps those that it imports.
INSTALL = install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint other-parts test-newest test-oldest test-matrix api docs notebooks bench

demo: .venv-demo/ready
	@.venv-demo/bin/python examples/pretrain.py $(ARGS)

check: .venv/ready
	$(MAKE) -j2 lint test-newest JOBS=2 ARGS="$(QUICK)"

test: .venv/ready
	@$(MAKE) --jobs $(JOBS) --keep-going --output-sync --no-print-directory lint $(PARTS:%=part-%) other-parts docs

part-%: .venv/ready
	.venv/bin/pytest -q tests/$*

other-parts: .venv/ready
	.venv/bin/pytest -q $(PARTS:%=--ignore=tests/%)

test-newest: .venv/ready
	.venv/bin/$(PYTEST) $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/$(PYTEST) -m "not newest" $(CORE)

test-matrix: $(MATRIX:%=.venv-%/ready)
	for pair in $(MATRIX); do .venv-$$pair/bin/$(PYTEST) -m "not newest" $(CORE) || exit; done

api: .venv/ready
	.venv/bin/python tools/api_page.py

docs: .venv/ready
	.venv/bin/mkdocs build

notebooks: .venv/ready
	.venv/bin/jupyter execute --inplace notebooks/*.ipynb

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/speed.py $(ARGS)

# The environment $(1), with torch and then the packages $(2).
define from_pypi
	@echo "Installing into $(1). This happens once, and takes a few minutes."
	@$(PYTHON) -m venv $(1)
	@$(1)/bin/pip $(INSTALL) $(TORCH) uv
	@$(1)/bin/uv pip install -q --system-certs --python $(1) $(2)
endef

.venv-demo/ready: pyproject.toml
	$(call from_pypi,.venv-demo,-e . 'transformers>=4.57')
	@touch $@

.venv/ready: pyproject.toml
	$(call from_pypi,.venv,-e '.[dev]')
	@.venv/bin/uv pip install -q --system-certs --python .venv --no-deps $(TORCHTITAN) $(TOKEN_WRITERS)
	@.venv/bin/uv pip install -q --system-certs --python .venv --no-deps --target .venv/tokenizers-1 tokenizers==1.0.1
	@.venv/bin/uv pip install -q --system-certs --python .venv --no-deps --target .venv/deepspeed $(DEEPSPEED)
	@touch $@

# The environment $(1), with Python $(2), torch $(3), and the packages $(4).
define from_conda_forge
	rm -rf $(1)
	micromamba create -q -y -p $(CURDIR)/$(1) -c conda-forge python=$(2) 'pytorch=$(3)=cpu_generic*' uv
	$(1)/bin/uv pip install -q --system-certs --python $(1)/bin/python -e . $(TEST_TOOLS) $(4)
	touch $(1)/ready
endef

.venv-oldest/ready: pyproject.toml
	$(call from_conda_forge,.venv-oldest,3.10,2.5.1,$(OLDEST))

.venv-3.%/ready: pyproject.toml
	$(call from_conda_forge,$(@D),3.$(word 1,$(subst -, ,$*)),$(word 2,$(subst -, ,$*)),transformers trl lightning)

# LitData comes without its dependencies, since its torchvision would replace torch.
.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip $(INSTALL) $(TORCH)
	.venv-bench/bin/pip $(INSTALL) -e '.[fast]' transformers torchdata grain zephon webdataset psutil matplotlib \
		boto3 lightning-utilities obstore polars requests tifffile
	.venv-bench/bin/pip $(INSTALL) --no-deps litdata $(TOKEN_WRITERS)
	touch $@
