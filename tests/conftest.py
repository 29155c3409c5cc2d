"""The tests' Hub is the loopback one. Only tokenizers come from the real Hub."""

import atexit
import gc
import os
import shutil
import tempfile
import uuid

import pytest
from hub import Hub
from hypothesis import HealthCheck, settings

REAL_HUB = os.environ.setdefault("SHARDMARK_REAL_HUB", os.environ.get("HF_ENDPOINT", "https://huggingface.co"))
SCRATCH = tempfile.mkdtemp(prefix="shardmark-tests-")
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
HUB = Hub(SCRATCH)
os.environ |= HUB.env | {"HF_DATASETS_CACHE": f"{SCRATCH}/.cache", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

import datasets  # noqa: E402
import pyarrow  # noqa: E402
import torch  # noqa: E402

datasets.config.USE_PARQUET_EXPORT = False
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
datasets.disable_progress_bars()
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # the frameworks' millions of objects would be scanned again and again, and copied in each fork
    gc.set_threshold(50_000, 10, 10)  # most objects here are rows, which hold no cycles


@pytest.fixture(scope="module", autouse=True)
def little_memory():
    """A fork takes the longer the more memory its process has, so what a module's tests have freed is given back."""
    yield
    gc.collect()
    pyarrow.default_memory_pool().release_unused()
    pyarrow.system_memory_pool().release_unused()


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # which a loader takes if it is given no seed, in a module's fixtures too
    # .ci/run installs FFmpeg whenever this program is missing, so no test is skipped there.
    if item.get_closest_marker("ffmpeg") and not shutil.which("ffmpeg"):
        pytest.skip("decoding audio needs FFmpeg")


@pytest.fixture(scope="session")
def running_hub():
    """For property tests, which cannot have a fixture of their own for each example."""
    return HUB


@pytest.fixture
def hub():
    HUB.reset()
    yield HUB
    HUB.reset()


@pytest.fixture
def as_if_large():
    """A source of over 64 KB is read as one of over 64 MB is."""
    from support import megabyte_of

    with megabyte_of(1024, reads_ahead=True):
        yield


@pytest.fixture
def repo(hub):
    """The name of a new dataset repo. Its files go into ``hub.root / repo``."""
    return f"org/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def tokenizer_folder():
    from huggingface_hub import snapshot_download

    files = [
        "tokenizer.json",
        "tokenizer_config.json",
        "config.json",
        "vocab.*",
        "merges.txt",
        "special_tokens_map.json",
    ]
    return lambda name: snapshot_download(name, endpoint=REAL_HUB, allow_patterns=files)


@pytest.fixture(scope="session")
def gpt2(tokenizer_folder):
    """Its encoder is kept too, since building one takes longer than most tests."""
    from transformers import AutoTokenizer

    from shardmark.stages.encoder import encoder_for

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder("openai-community/gpt2"))
    encoder = encoder_for(tokenizer, fast=True)
    yield encoder.tokenizer


@pytest.fixture(scope="session")
def smol(tokenizer_folder):
    """It has a chat template."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture
def loaded_gpt2(gpt2, smol, monkeypatch):
    """Code that asks for one of these tokenizers by name gets the loaded one, since the loopback Hub has no models."""
    from transformers import AutoTokenizer

    by_name = {"openai-community/gpt2": gpt2, "HuggingFaceTB/SmolLM2-135M-Instruct": smol}
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", by_name.__getitem__)
    return gpt2


@pytest.fixture(scope="session")
def titan():
    """torchtitan imports two names of a nightly torch for its expert layers, which nothing here runs."""
    from torch.distributed import pipelining

    with pytest.MonkeyPatch.context() as patch:
        for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
            patch.setattr(pipelining, name, getattr(pipelining, name, object), raising=False)
        from shardmark.integrations import torchtitan

    return torchtitan


@pytest.fixture
def user_env():
    """The environment for a program that a user would run."""
    return os.environ | {"HF_ENDPOINT": REAL_HUB, "MPLBACKEND": "Agg"}
