"""The worker's table of sequences is sized for the longest context, which few of them use."""

import psutil
import pytest

from replica.errors import SetupError
from replica.protocol.sampling_params import SamplingParams
from replica.worker.sequence_table import SequenceTable
from tests.support.engines import new_request


def test_short_sequences_touch_few_pages_of_a_wide_table():
    before = psutil.Process().memory_info().rss
    table = SequenceTable(num_slots=256, max_length=1 << 20, block_size=16, vocab_size=1000)
    for slot in range(256):
        table.add_request(new_request([1] * 10, SamplingParams(), slot=slot))
        table.update_block_table(slot, 0, [slot])
    assert psutil.Process().memory_info().rss - before < 64 << 20  # 572 MiB with huge pages


def test_a_table_beyond_the_address_space_names_its_settings():
    with pytest.raises(SetupError, match="lower max_model_len or max_num_seqs"):
        SequenceTable(num_slots=1 << 24, max_length=1 << 32, block_size=16, vocab_size=1000)
