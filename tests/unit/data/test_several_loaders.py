"""Which loaders move on, which orders new ones get, and how such runs resume."""

import contextlib
import itertools
import json

import pytest
import torch
from samples.data_sets import Augmented, Stream
from torch import nn
from torch.utils.data import RandomSampler

from stoke_like import Stoke, StokeWarning

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")


@pytest.fixture
def stoke():
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            Stoke(
                nn.Linear(1, 1),
                lambda model: torch.optim.SGD(model.parameters(), 1e-6),
                batch_size_per_device=4,
                verbose=False,
                **{"seed": 0} | options,
            )
        )


def rows(count):
    return torch.arange(float(count))[:, None]


def ids(batches):
    return [int(value) for batch in batches for value in batch]


def learn(s, *inputs, target=None):
    loss = sum(s.model(x).mean() for x in inputs)
    s.backward(loss if target is None else loss * target.mean())
    s.step()


def evaluate(s, x):
    with torch.no_grad():
        s.model(x)


USES = {
    "joined": lambda s, a, b: learn(s, torch.cat([a, b])),
    "added": lambda s, a, b: learn(s, a + b),
    "two forwards": learn,
    "one computed": lambda s, a, b: learn(s, a, b * 2),
    "both computed": lambda s, a, b: learn(s, a * 2, b * 2),
    "in turns": lambda s, a, b: (learn(s, a), learn(s, b)),
    "only in the loss": lambda s, a, b: learn(s, a, target=b),
    "pseudo-labels, joined": lambda s, a, b: (evaluate(s, b), learn(s, torch.cat([a, b]))),
    "pseudo-labels, apart": lambda s, a, b: (evaluate(s, b), learn(s, a, b * 2)),
}
PAIRINGS = {
    "long first": lambda long, short: zip(long, short, strict=False),
    "short first": lambda long, short: ((a, b) for b, a in zip(short, long, strict=False)),
    "nested": lambda long, short: ((a, b) for a in itertools.islice(long, 2) for b in short),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("swapped", [False, True])
def test_every_loader_that_feeds_training_reshuffles(stoke, use, pairing, swapped):
    s, firsts = stoke(), set()
    long, short = (s.DataLoader(rows(n), shuffle=True) for n in (200, 8))
    for _ in range(3):
        for step, pair in enumerate(PAIRINGS[pairing](long, short)):
            USES[use](s, *(pair[::-1] if swapped else pair))
            if step == 0:
                firsts.add(str(ids(pair[:1])))
    assert len(firsts) == 3


@pytest.mark.parametrize("use", ["joined", "two forwards", "one computed"])
def test_a_new_iterator_for_each_step_reshuffles(stoke, use):
    s, seen = stoke(), set()
    other = s.DataLoader(rows(200), shuffle=True)
    for a in s.DataLoader(rows(16)):
        b = next(iter(other))
        USES[use](s, a, b)
        seen.add(str(ids([b])))
    for _ in range(4):
        b = next(iter(other)) * 1
        learn(s, b)
        seen.add(str(ids([b])))
    assert len(seen) >= 7


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: x * 2])
@pytest.mark.parametrize("when", ["peek", "kept peek", "before", "after", "pass", "zipped"])
def test_a_loader_that_does_not_feed_training_stays(stoke, when, scale):
    s = stoke(grad_accum_steps=2)
    train, other = s.DataLoader(rows(10), shuffle=True), s.DataLoader(rows(40), shuffle=True)
    first, kept = ids([next(iter(other))]), iter(other)
    if when == "kept peek":
        next(kept)
    for x in train:
        if when in ("before", "zipped"):
            v = next(kept)
        if when == "before":
            evaluate(s, scale(v))
        if when == "pass":
            evaluate(s, scale(next(iter(other))))
        if when == "zipped" and scale(x) is not x:
            evaluate(s, v)
        learn(s, scale(x))
        if when in ("after", "zipped"):
            evaluate(s, scale(next(kept) if when == "after" else v))
    del kept
    assert ids([next(iter(other))]) == first


def epochs_of(loader, count):
    return [ids(loader) for _ in range(count)]


BUILDS = {
    "shuffle": lambda s: s.DataLoader(rows(12), shuffle=True),
    "sampler": lambda s: s.DataLoader(rows(12), sampler=RandomSampler(range(12))),
    "stream": lambda s: s.DataLoader(Stream(12, shuffle=True)),
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_loader_built_for_each_epoch_has_the_orders_of_one_that_is_kept(stoke, build):
    expected = epochs_of(build(stoke()), 3)
    assert len(set(map(str, expected))) == 3
    s = stoke()
    assert [ids(build(s)) for _ in range(3)] == expected
    s, orders = stoke(), []
    for _ in range(3):
        loader = build(s)
        loader.itself = loader
        batches = iter(loader)
        assert loader.epoch == 0
        orders.append(ids(batches))
    assert orders == expected


def test_workers_augment_anew_also_when_the_dataset_grows(stoke):
    s, noise = stoke(), []
    for length in (4, 4, 8):
        dataset = torch.utils.data.Subset(Augmented(), range(length))
        for _, x in s.DataLoader(dataset, num_workers=1):
            learn(s, x.float().reshape(-1, 1))
            noise.append(x)
    assert len(torch.cat(noise).unique()) == 16 * 3


def test_loaders_side_by_side_differ_and_the_first_keeps_its_order(stoke):
    s = stoke()
    s.DataLoader(rows(30))
    loaders = [s.DataLoader(data, shuffle=True) for data in (rows(30), rows(30), range(30))]
    orders = [epochs_of(loader, 2) for loader in reversed(loaders)]
    assert len({str(order) for epochs in orders for order in epochs}) == 6
    assert orders[-1] == epochs_of(stoke().DataLoader(rows(30), shuffle=True), 2)


def test_set_epoch_and_equal_generators_give_equal_orders(stoke):
    s, expected = stoke(), epochs_of(stoke().DataLoader(rows(12), shuffle=True), 3)
    for epoch in (0, 2, 1, 0):
        pair = [s.DataLoader(rows(12), shuffle=True) for _ in "ab"]
        for loader in pair:
            loader.set_epoch(epoch)
        assert [ids(loader) for loader in pair] == [expected[epoch]] * 2
    seeded = [torch.Generator().manual_seed(3) for _ in "ab"]
    first, second = (ids(s.DataLoader(rows(12), shuffle=True, generator=g)) for g in seeded)
    assert first == second
    with pytest.warns(StokeWarning, match="same generator.*set_epoch"):
        ids(s.DataLoader(rows(12), shuffle=True, generator=seeded[1]))
    loader = s.DataLoader(rows(12), shuffle=True, generator=seeded[1])
    loader.set_epoch(1)
    assert ids(loader) != first


def run_anew(s, folder, style, stop=None):
    """Three epochs with new loaders, saved at the `stop`-th chance. Returns the ids after that."""
    start, seen, chances = s.resume(folder) or {"epoch": 0}, [], itertools.count()

    def chance(epoch):
        if next(chances) == stop:
            s.save(folder, extras={"epoch": epoch})
            seen.clear()

    if style.startswith("measured"):
        loader = s.DataLoader(rows(8), shuffle=True)
        assert len(loader) == 2
    for epoch in range(start["epoch"], 3):
        loader = s.DataLoader(rows(8), shuffle=True)
        if style.endswith("set_epoch"):
            loader.set_epoch(epoch)
        for x in loader:
            learn(s, x)
            seen.extend(ids([x]))
            chance(epoch)
        if style == "dropped":
            del loader
        other = s.DataLoader(rows(8 if style == "alike" else 6), shuffle=True)
        seen.extend(ids(other))
        if style == "dropped":
            del other
        chance(epoch + 1)
    return seen


@pytest.mark.parametrize(
    ("style", "stop"),
    [
        *itertools.product(["dropped", "rebound", "set_epoch"], [0, 2, 3, 4, 5]),
        *itertools.product(["measured", "measured, set_epoch"], [0, 2, 3]),
        ("alike", 3),
    ],
)
def test_a_run_with_new_loaders_resumes_exactly(stoke, tmp_path, style, stop):
    rest = run_anew(stoke(), tmp_path, style, stop)
    assert run_anew(stoke(seed=5), tmp_path, style) == rest


def test_loaders_that_were_saved_with_one_seed_keep_it(stoke):
    state = {"seed": 7, "epoch": 1, "position": [], "layout": {}}
    entry = {"dataset": "Tensor", "length": 12, "sampler": "RandomSampler", "state": state}
    s, expected = stoke(), epochs_of(stoke(seed=7).DataLoader(rows(12), shuffle=True), 3)[1:]
    s._run.loaders.load_state_dict(json.loads(json.dumps({"seed": 7, "loaders": [entry] * 2})))
    loaders = [s.DataLoader(rows(12), shuffle=True) for _ in "ab"]
    assert [loader.state_dict() for loader in loaders] == [state] * 2
    assert [epochs_of(loader, 2) for loader in loaders] == [expected] * 2


def test_rows_that_may_not_be_samples_ask_for_a_weight(stoke):
    s = stoke(grad_accum_steps=2)
    (x,) = s.DataLoader(list("abcd"), collate_fn=lambda texts: torch.ones(3, 9, 1))
    with pytest.warns(StokeWarning, match="weight=") as said:
        s.backward(s.model(x).mean())
    assert said[0].filename == __file__
    s.step()
    s.backward(s.model(x).mean(), weight=len(x))


@pytest.mark.parametrize("joined", [True, False])
def test_a_loader_that_is_labelled_before_the_other_is_drawn_reshuffles(stoke, joined):
    s, firsts = stoke(), set()
    labelled, unlabelled = (s.DataLoader(rows(n), shuffle=True) for n in (8, 200))
    for _ in range(3):
        first, second = iter(unlabelled), iter(labelled)
        for _ in range(2):
            s.model_access.eval()
            evaluate(s, u := next(first))
            s.model_access.train()
            x = next(second)
            learn(s, *([torch.cat([x, u])] if joined else [x, u * 2]))
            firsts.add(str(ids([u])))
    assert len(firsts) == 6


def assert_weighted_by_samples(stoke, inputs):
    """`inputs(s)` yields the inputs of each micro-batch, and its samples."""
    results = []
    for given in (True, False):
        torch.manual_seed(0)
        s = stoke(grad_accum_steps=99)
        s.optimizer.param_groups[0]["lr"] = 1.0
        for x, samples in inputs(s):
            s.backward(s.model(x).mean(), weight=samples if given else None)
        s.flush()
        results.append(s.model_access.weight.detach())
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("skipped", [None, 0, 1])
@pytest.mark.parametrize("anew", [True, False])
def test_a_loop_that_keeps_all_batches_is_not_taken_to_prefetch(stoke, skipped, anew):
    def inputs(s):
        kept, loader = [], s.DataLoader(rows(18))
        for _ in range(2):
            loader = s.DataLoader(rows(18)) if anew else loader
            for step, x in enumerate(loader):
                kept.append(x)
                if step != skipped:
                    yield x[None] * 2, len(x)

    assert_weighted_by_samples(stoke, inputs)


def test_two_views_beside_an_evaluation_keep_their_weight(stoke):
    def inputs(s):
        validation = itertools.cycle(s.DataLoader(rows(7)))
        for x in s.DataLoader(rows(18)):
            yield torch.cat([x, x * 2]), len(x)
            s.model_access.eval()
            evaluate(s, next(validation))
            s.model_access.train()

    assert_weighted_by_samples(stoke, inputs)


def test_a_skipped_last_batch_is_not_taken_for_the_next_epochs_first(stoke):
    def inputs(s):
        loader = s.DataLoader(rows(18))
        for _ in range(2):
            for step, x in enumerate(loader):
                if step not in (0, 4):
                    yield x[None] * 2, len(x)

    assert_weighted_by_samples(stoke, inputs)
