PYTHON ?= python3
# The release of torch that the tests and figures are for. It is installed first, so that nothing else picks one.
# uv installs the rest: pip takes minutes to find releases that go together.
TORCH ?= torch==2.13.0
OLDEST = datasets==4.0.0 huggingface_hub==1.1.0 pyarrow==21.0.0 numpy==1.26.4 pandas==2.2.3 msgspec==0.19.0 \
	tenacity==9.0.0 cloudpickle==3.0.0 isal==1.7.0 zstandard==0.22.0 backports.zstd==1.0.0
CORE = tests/compatibility tests/runtime/test_epochs.py \
	tests/hf/test_translation.py::test_each_method_gives_the_same_rows tests/hf/test_translation.py::test_parquet_options \
	tests/hf/test_translation.py::test_images_are_decoded_as_datasets_decodes_them \
	tests/runtime/test_resume.py::test_each_format_gives_the_files_rows_and_resumes \
	tests/readers/test_files.py::test_a_bad_line_is_named_or_skipped \
	tests/storage/test_network.py::test_random_faults_and_a_resume_change_nothing
QUICK = tests/order tests/checkpoint tests/pipeline tests/stages/test_mixing.py tests/hf tests/runtime/test_epochs.py \
	tests/loader tests/test_dataset.py tests/test_layout.py tests/compatibility/test_golden.py \
	tests/compatibility/test_recorded.py::test_a_fresh_run_gives_the_recorded_batches_and_states

# Compiling every installed module takes minutes. Python compiles and keeps those that it imports.
INSTALL = install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint test-newest test-oldest notebooks bench

demo: .venv/ready
	.venv/bin/python examples/pretrain.py $(ARGS)

check: lint
	.venv/bin/pytest -q -n 2 --dist worksteal $(QUICK)

test: .venv/ready
	$(MAKE) -j3 lint test-newest .venv/oldest/ready
	$(MAKE) test-oldest

test-newest: .venv/ready
	.venv/bin/pytest -q -n 2 --dist worksteal $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The oldest releases go in front of the others on the path, which saves a second copy of torch.
test-oldest: .venv/ready .venv/oldest/ready
	PYTHONPATH=.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/bin/pytest -q -p xdist -p pytest_timeout \
		-n 2 --dist worksteal -m "not newest" $(CORE)

notebooks: .venv/ready
	.venv/bin/jupyter execute --inplace notebooks/*.ipynb

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/speed.py $(ARGS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip $(INSTALL) $(TORCH) uv
	.venv/bin/uv pip install -q --system-certs --python .venv -e '.[dev]'
	touch $@

.venv/oldest/ready: .venv/ready Makefile
	rm -rf .venv/oldest
	.venv/bin/pip $(INSTALL) --no-deps --target .venv/oldest $(OLDEST) fsspec==2025.3.0 dill==0.3.8 \
		multiprocess==0.70.16 httpx httpcore pytz
	touch $@

# LitData comes without its dependencies, since its torchvision would replace torch.
.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip $(INSTALL) $(TORCH)
	.venv-bench/bin/pip $(INSTALL) -e '.[fast]' transformers torchdata grain zephon psutil matplotlib \
		boto3 lightning-utilities obstore polars requests tifffile
	.venv-bench/bin/pip $(INSTALL) --no-deps litdata
	touch $@
