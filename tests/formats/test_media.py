"""Values that cannot be pickled reach the trainer from its workers, whatever made them."""

import io
import threading
import time
import wave

import numpy as np
import pytest
from datasets import Dataset, Pdf, load_dataset
from PIL import Image
from support import joined

from shardmark import StatefulDataLoader

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("ignore:shardmark")]


def sound(number):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(number).integers(-9999, 9999, 400 + 2 * number, np.int16).tobytes())
    return buffer.getvalue()


def samples_of(rows):
    return [each["audio"].get_all_samples().data.tolist() for each in rows]


@pytest.mark.ffmpeg
@pytest.mark.parametrize(("files", "most_of_a_lane"), [(150, 20), (270, 36)])
def test_an_audio_folder_on_the_hub_is_fetched_many_files_at_once(hub, repo, monkeypatch, files, most_of_a_lane):
    """As many as datasets fetches, unless a lane has fewer. The batches of 4 are dealt to 8 lanes."""
    (hub.root / repo).mkdir(parents=True)
    for number in range(files):
        (hub.root / repo / f"{number:03d}.wav").write_bytes(sound(number))
    source = load_dataset(repo, split="train", streaming=True)
    expected = samples_of(source)
    assert samples_of(joined(StatefulDataLoader(source, 4, num_workers=2, collate_fn=list))) == expected

    admit, waiting, most = hub.admit, set(), []

    def slowly(*request):
        """Holds a request until no more come, so that a busy machine counts as many as an idle one."""
        waiting.add(threading.get_ident())
        seen = 0
        while seen < len(waiting):
            most.append(seen := len(waiting))
            time.sleep(0.2)
        waiting.discard(threading.get_ident())
        return admit(*request)

    monkeypatch.setattr(hub, "admit", slowly)
    list(source)
    most_of_datasets = max(most)
    most.clear()
    assert samples_of(joined(StatefulDataLoader(source, 4, collate_fn=list))) == expected
    assert max(most) >= min(most_of_datasets, most_of_a_lane) >= 20


@pytest.mark.ffmpeg
def test_a_decoder_that_a_function_opens_leaves_its_worker():
    from torchcodec.decoders import AudioDecoder

    source = Dataset.from_dict({"id": range(5)}).to_iterable_dataset()
    source = source.map(lambda row: {"audio": AudioDecoder(sound(row["id"]), sample_rate=16_000)})
    assert samples_of(joined(StatefulDataLoader(source, 2, num_workers=1, collate_fn=list))) == samples_of(source)


@pytest.mark.parametrize("by", ["bytes", "path"])
def test_a_pdf_leaves_its_worker(tmp_path, by):
    paths = [tmp_path / f"{number}.pdf" for number in range(3)]
    for number, path in enumerate(paths):
        Image.new("L", (20 + number, 30)).save(path)
    values = [{"bytes": path.read_bytes(), "path": None} if by == "bytes" else str(path) for path in paths]
    source = Dataset.from_dict({"pdf": values}).cast_column("pdf", Pdf()).to_iterable_dataset()
    rows = joined(StatefulDataLoader(source, 2, num_workers=2, collate_fn=list))
    assert [each["pdf"].pages[0].width for each in rows] == [20, 21, 22]
