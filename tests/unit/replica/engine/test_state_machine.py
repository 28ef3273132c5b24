"""Random adds, steps, cancels, evictions and retention in a tight cache, under either policy."""

from dataclasses import replace

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from replica.protocol.block_hashes import CachedPrefix, hash_blocks, root_hash
from replica.protocol.requests import TenantShare
from tests.support.engines import (
    FakeWorker,
    Harness,
    continuation,
    prompt_of,
    spec_of,
    with_adapters,
)

_CACHE_KINDS = (
    [{}] * 3 + [{"window": n} for n in (5, 16, 32)] + [{"state_blocks": n} for n in (1, 2, 3)]
)
_HINTS = [
    {},
    {"branch_points": (16, 35)},
    {"generation_prompt_tokens": 9, "ends_with_tool_result": True},
]
_CALLERS = [  # each with its adapter
    ({"tenant": TenantShare(name, weight), "priority": priority}, adapter)
    for name, weight, priority, adapter in [
        ("a", 1, 0, ""),
        ("b", 3, 0, ""),
        ("c", 0.1, 0, ""),
        ("a", 1, -1, ""),
        ("b", 0.5, 1, ""),
        ("a", 1, 0, "x"),
        ("a", 1, 1, "y"),
        ("b", 3, 0, "z"),
    ]
]


@pytest.mark.parametrize(
    "runs", [135, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.long])]
)
@pytest.mark.timeout(900)
def test_integrity_holds_and_every_request_ends_with_the_right_tokens(tiny_model, runs):
    base, totals, resumed = with_adapters(spec_of(tiny_model), *"xyz"), [], []
    ample = spec_of(tiny_model, kv_cache_tokens=4096)
    roomy = Harness(ample, FakeWorker(ample))
    roomy.engine.check = lambda: None

    @seed(0)
    class Machine(RuleBasedStateMachine):
        @initialize(
            blocks=st.integers(7, 12),
            budget=st.sampled_from([3, 16, 40, 4096]),
            max_num_seqs=st.sampled_from([2, 256]),
            caching=st.sampled_from([True, True, False]),
            drafts=st.sampled_from([0, 0, 3, 20]),
            host=st.sampled_from([0, 0, 1, 4, 30]),
            policy=st.sampled_from(["reuse", "lru"]),
            kind=st.sampled_from(_CACHE_KINDS),
            sharing=st.sampled_from([(None, 1), (None, 2), ("file", 1), ("file", 2)]),
        )
        def start(self, blocks, budget, max_num_seqs, caching, drafts, host, policy, kind, sharing):
            tight = replace(
                base.settings,
                kv_cache_tokens=16 * (blocks - 2 * ("window" in kind)),
                max_num_batched_tokens=budget,
                max_num_seqs=max_num_seqs,
                enable_prefix_caching=caching,
                speculative_tokens=0 if "state_blocks" in kind else drafts,
                eviction_policy=policy,
                tenants_file=sharing[0],
                max_loras=sharing[1],
            )
            spec = replace(base, settings=tight)
            worker = FakeWorker(spec, drafts=True, host_blocks=host * caching, **kind)
            self.harness, self.expected = Harness(spec, worker), {}
            self.searches = set()
            self.peer = Harness(spec, FakeWorker(spec, **kind))

        @rule(
            pieces=st.lists(st.integers(0, 2), max_size=3),
            tail=st.sampled_from([0, 0, 1, 7, 15]),
            length=st.sampled_from([0, 1, 2, 20, 45]),
            stop_at=st.none() | st.integers(0, 30),
            n=st.integers(1, 3),
            prompt_logprobs=st.sampled_from([None, None, 0]),
            retention=st.sampled_from([(), [(16, 300)], [(99, 300)], [(20, 3600), (99, 300)]]),
            hints=st.sampled_from(_HINTS),
            caller=st.sampled_from(_CALLERS),
        )
        def add(self, pieces, tail, length, stop_at, n, prompt_logprobs, retention, hints, caller):
            prompt = [t for piece in pieces for t in prompt_of(16, piece)] + prompt_of(tail) or [9]
            tokens = continuation(prompt, length, caller[1])
            stops = [] if stop_at is None else tokens[stop_at : stop_at + 1]
            tokens = tokens[: tokens.index(stops[0]) + 1] if stops else tokens
            name = self.harness.add(
                prompt,
                retention,
                hints=hints | caller[0],
                adapter=caller[1],
                max_tokens=length,
                n=n,
                stop_token_ids=stops,
                prompt_logprobs=prompt_logprobs,
            )
            self.expected |= {(name, choice): tokens for choice in range(n)}

        @rule(
            length=st.sampled_from([15, 16, 40]),
            n=st.integers(1, 5),
            max_tokens=st.sampled_from([1, 3, 22]),
            caller=st.sampled_from(_CALLERS),
        )
        def search(self, length, n, max_tokens, caller):
            """Beams must come out as they do with room to spare."""
            options = {
                "use_beam_search": True,
                "n": n,
                "max_tokens": max_tokens,
                "stop_token_ids": [5],
            }
            alone = roomy.add(prompt_of(length), **options)
            roomy.drain()
            name = self.harness.add(
                prompt_of(length), hints=caller[0], adapter=caller[1], **options
            )
            self.expected |= {(name, c): roomy.tokens(alone, c) for c in range(n)}
            self.searches.add(name)

        @rule(
            steps=st.sampled_from([1, 1, 3, 20]),
            ahead=st.booleans(),
            wait_s=st.sampled_from([0, 0, 200, 4000]),
        )
        def step(self, steps, ahead, wait_s):
            self.harness.now += wait_s
            for _ in range(steps):
                self.harness.step()
            if ahead:
                self.harness.schedule()

        @precondition(lambda self: self.expected)
        @rule(data=st.data())
        def cancel(self, data):
            key = data.draw(st.sampled_from(sorted(self.expected)))
            self.harness.engine.abort_request(*key)
            sent = self.harness.tokens(*key)
            assert sent == self.expected.pop(key)[: len(sent)]
            if key[0] in self.searches:  # which ends as a whole
                self.expected = {k: v for k, v in self.expected.items() if k[0] != key[0]}

        @precondition(lambda self: self.harness.engine.block_pool.cached)
        @rule()
        def evict(self):
            """While retained blocks fit their share, one is lost only if no other can be."""
            pool = self.harness.engine.block_pool
            retained = {block_hash for block_hash, block in pool.tree.items() if block.retained_s}
            pool.evict()
            size = len(retained) * (1 + self.harness.worker.info.state_blocks)
            if 2 * size <= pool.total + pool.host_total and retained - pool.tree.keys():
                assert all(block.retained_s or block.ref_count for block in pool.tree.values())

        @precondition(lambda self: self.harness.spec.settings.enable_prefix_caching)
        @rule(pieces=st.lists(st.integers(0, 2), min_size=1, max_size=3), outward=st.booleans())
        def copy(self, pieces, outward):
            prompt = [token for piece in pieces for token in prompt_of(16, piece)]
            hashes = hash_blocks(root_hash(base.fingerprint, ""), prompt, 16)
            hashes = self.peer.engine.block_pool.shape.chain(hashes)
            source, target = (self.harness, self.peer) if outward else (self.peer, self.harness)
            if not outward:
                name = self.peer.add([*prompt, 9], max_tokens=1)
                self.peer.drain()
                assert self.peer.tokens(name) == continuation([*prompt, 9], 1)
            source.engine.kv_connector.read(
                hashes,
                lambda data: target.engine.kv_connector.write_from_peer(
                    CachedPrefix(hashes, 1), 0, data
                ),
            )
            self.peer.drain()

        @invariant()
        def nothing_is_lost(self):
            self.harness.engine.check()

        def teardown(self):
            if not hasattr(self, "harness"):
                return
            harness, pool = self.harness, self.harness.engine.block_pool
            harness.drain()
            assert self.expected.keys() <= harness.finished.keys()
            assert {key: harness.tokens(*key) for key in self.expected} == self.expected
            listed = [*pool.tree.values()]
            if pool.lists_snapshots:
                listed = [b for b in listed if b.window and len(b.window.ids) == pool.shape.groups]
            ids = [b.window.ids[0] if pool.lists_snapshots else b.id for b in listed]
            on_device = sum(block_id < pool.total for block_id in ids)
            assert [summary.size // 8 for summary in pool.summaries()] == [
                on_device,
                len(ids) - on_device,
            ]
            harness.now += 3600
            assert harness.engine.stats().load.retained_blocks == 0
            totals.append(harness.engine.counters())
            hits = (outputs[0].cached_tokens for outputs in harness.outputs.values() if outputs)
            resumed.append(pool.lists_snapshots and any(hits))
            assert harness.spec.settings.enable_prefix_caching or not pool.cached

    chosen = settings(max_examples=runs, stateful_step_count=40, deadline=None, database=None)
    # Shrinking a failure would take minutes.
    chosen = settings(chosen, phases=["generate"], report_multiple_bugs=False)
    run_state_machine_as_test(Machine, settings=chosen)
    for event in "preemptions", "restored_blocks", "copied_blocks":
        assert sum(bool(getattr(run, event)) for run in totals) > runs / 20, (
            f"too few runs have {event}"
        )
    assert sum(resumed) > runs / 20, "too few runs resume from a snapshot"
