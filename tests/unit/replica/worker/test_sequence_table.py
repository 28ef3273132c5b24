"""The worker's table of sequences is sized for the longest context, which few of them use."""

import psutil
import pytest

from replica.errors import SetupError
from replica.protocol.sampling_params import SamplingParams
from replica.protocol.steps import NewRequestData
from replica.worker.sequence_table import SequenceTable


def test_short_sequences_touch_few_pages_of_a_wide_table():
    before = psutil.Process().memory_info().rss
    table = SequenceTable(256, 1 << 20, 16, 1000)
    for slot in range(256):
        table.admit(NewRequestData(slot, [1] * 10, 10, 0, 0, 0, SamplingParams()))
        table.set_blocks(slot, 0, [slot])
    assert psutil.Process().memory_info().rss - before < 64 << 20  # 572 MiB with huge pages


def test_a_table_beyond_the_address_space_names_its_settings():
    with pytest.raises(SetupError, match="lower max_model_len or max_num_seqs"):
        SequenceTable(1 << 24, 1 << 32, 16, 1000)
