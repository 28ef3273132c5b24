"""The size of a replica's messages, and their pace."""

import asyncio
import pickle

import pytest

from replica.protocol.outputs import EngineOutput, GatewayLoad, Logprobs
from replica.protocol.requests import GenerationRequest
from replica.protocol.sampling_params import SamplingParams
from replica.streams import pace
from replica.streams.buffer import OutputBuffer
from replica.streams.outbox import Outbox


def buffer_in(outbox, name, parent="", **sampling):
    request = GenerationRequest(name, "", "", [5], SamplingParams(**sampling), parent_id=parent)
    outbox.add(buffer := OutputBuffer(request))
    return buffer


def output(tokens, logprobs=(), finish=None):
    return EngineOutput("", 0, tokens, logprobs, (), 0, finish)


def test_a_backlog_leaves_in_messages_that_grpc_takes_and_holds_up_no_other_stream():
    async def main():
        outbox = Outbox("replica", lambda: None)
        large, small = buffer_in(outbox, "large", logprobs=20), buffer_in(outbox, "small")
        large.on_feed = small.on_feed = True
        feed = outbox.feed_updates("feed")
        first = asyncio.ensure_future(anext(feed))
        await asyncio.sleep(0)
        tokens = range(100_000, 115_000)
        for token in tokens:
            large.add(output([token], [Logprobs(-1.0, [token] * 20, [-1.0] * 20)]))
        for buffer in large, small:
            buffer.add(output([7], finish="stop"))
            outbox.send(buffer)
        batches = [await first]
        while not large.is_done:
            batches.append(await anext(feed))
        sizes = [len(pickle.dumps(batch)) for batch in batches]
        assert max(sizes) < 2 << 20 < 4 << 20 < sum(sizes)
        assert batches[1]["small"].last
        updates = [batch["large"] for batch in batches]
        assert [t for update in updates for o in update.outputs for t in o.tokens] == [*tokens, 7]
        assert [update.last for update in updates] == [False] * (len(updates) - 1) + [True]

    asyncio.run(main())


def test_a_request_of_many_prompts_waits_longer_and_the_others_do_not():
    outbox = Outbox("replica", lambda: None)
    outbox.gateway_load = GatewayLoad(requests=2, chunk_s=1e-4)
    alone, *batch = buffer_in(outbox, "alone"), *(buffer_in(outbox, n, "p") for n in range(500))
    for buffer in alone, *batch:
        buffer.add(output([7]))
    outbox.send_round_if_due(pace.Pace("cuda"), alone.sent_at + 0.1)
    assert (alone.ready.is_set(), any(buffer.ready.is_set() for buffer in batch)) == (True, False)
    outbox.send_round_if_due(pace.Pace("cuda"), batch[-1].sent_at + 1)
    assert all(buffer.ready.is_set() for buffer in batch)


def test_the_pace_follows_the_gateways_load_and_the_models_use_of_the_cores(monkeypatch):
    def interval_s(requests, chunk_s=1e-4, device="cuda", busy=1.0, cores=2):
        monkeypatch.setattr(pace, "usable_cores", lambda: cores)
        paced = pace.Pace(device)
        for step in range(100):
            paced.observe_step(busy * 0.01, step * 0.01)
        return paced.interval_s(GatewayLoad(requests, chunk_s))

    assert interval_s(1) == interval_s(8) < interval_s(256) < interval_s(10**6) == 1
    assert interval_s(256, chunk_s=2e-4) == pytest.approx(2 * interval_s(256))
    assert interval_s(8, device="cpu", busy=0.01) == interval_s(8)
    assert interval_s(8, device="cpu") > interval_s(8, device="cpu", cores=16) > interval_s(8)
