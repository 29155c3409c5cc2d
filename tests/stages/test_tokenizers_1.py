"""tokenizers 1.0, whose tokenizers must be compiled before they can encode."""

import json
import os
import subprocess
import sys

import pytest
from support import recipe, row, take, write

from shardmark import StatefulDataLoader

USE_TOKENIZERS_1 = """
import json, sys, datasets, tokenizers, shardmark
assert tokenizers.__version__.startswith("1.")
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1])
data = shardmark.StatefulIterableDataset(datasets.load_dataset(sys.argv[2], split="train", streaming=True))
for each in (tokenizer, tokenizer.compile()):
    loader = shardmark.StatefulDataLoader(data.tokenize(each), 10, num_workers=1, collate_fn=list, seed=0)
    loader.load_state_dict(json.loads(sys.argv[3]))
    print(json.dumps([row["input_ids"] for batch in loader for row in batch]))
"""


@pytest.mark.newest
def test_tokenizers_1_gives_the_same_ids_and_resumes_a_state_of_an_earlier_release(tmp_path, gpt2, tokenizer_folder):
    """transformers still pins an earlier release, so the Makefile installs this one beside it."""
    from tokenizers import Tokenizer

    folder = write(tmp_path, [70, 3, 27])
    file = f"{tokenizer_folder('openai-community/gpt2')}/tokenizer.json"
    take(loader := StatefulDataLoader(recipe(folder).tokenize(Tokenizer.from_file(file)), 10, collate_fn=list), 2)
    path = os.pathsep.join([f"{sys.prefix}/tokenizers-1", *sys.path])
    command = [sys.executable, "-c", USE_TOKENIZERS_1, file, folder, json.dumps(loader.state_dict())]
    told = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE, text=True, check=True)
    expected = [gpt2(row(number)["text"])["input_ids"] for number in range(20, 100)]
    assert list(map(json.loads, told.stdout.splitlines())) == [expected, expected]
