"""Scripts that go wrong, and some that only look so. Also runs as: failure_cases.py FUNCTION."""

import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist

from stoke_like import Stoke, StokeError
from stoke_like.liveness.lockstep import Lockstep
from stoke_like.liveness.surveys import Surveys
from stoke_like.parallel import rendezvous
from stoke_like.status import StokeStatus

FOR_EVER = 1000


def stoke(steps=5, width=3, **options):
    torch.manual_seed(0)
    options = {"batch_size_per_device": 2, "verbose": False, "timeout": 50} | options
    model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Linear(width, 1))
    s = Stoke(model, lambda m: torch.optim.SGD(m.parameters(), lr=0.01), **options)
    train(s, steps)
    # Long enough for the heartbeats to tell of the last step.
    time.sleep(1)
    mark()
    return s


def mark():
    print(f"from {time.time()}", flush=True)


def train(s, steps):
    for _ in range(steps):
        s.backward(s.model(torch.full((2, 2), s.rank + 1.0, device=s.device)).square().mean())
        s.step()


def saves_alone(folder, **options):
    s = stoke(**options)
    if s.is_main:
        s.save(folder)
    s.barrier()


def leaves_the_loop(catch=False, **options):
    """Rank 1 makes the call that it always makes, so it goes into the collective unwarned."""
    s = stoke(**options)
    if s.is_main:
        with contextlib.suppress(StokeError) if catch else contextlib.nullcontext():
            s.full_state_dict()
        time.sleep(FOR_EVER)
    train(s, 1)


def recovers(**options):
    s = stoke(**options)
    with contextlib.suppress(StokeError):
        s.barrier() if s.is_main else s.all_reduce(1)
    train(s, 3)
    print("sum", s.all_reduce(1, "sum"))


def one_rank(does, who=1, call="train", closing=False, **options):
    s = stoke(**options)
    with s if closing else contextlib.nullcontext():
        if s.rank == who:
            if does == "raise":
                raise ValueError("the script's own message")
            if does == "finish":
                return
            if does in ("SIGKILL", "SIGSTOP"):
                os.kill(os.getpid(), getattr(signal, does))
            time.sleep(FOR_EVER)
        if call == "train":
            train(s, 1)
        elif call == "barrier":
            s.barrier()
        elif call == "own":
            dist.all_reduce(torch.ones(1))
        else:
            time.sleep(options["timeout"])
            train(s, 1)


def killed_in_its_survey(**options):
    """Rank 2 has claimed the turn to read all heartbeats, and never publishes them."""
    s = stoke(**options)
    if s.rank == 2:
        Surveys._take = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        while True:
            s._run.mesh.world._lockstep.heartbeat.refresh()
    train(s, 1)


def stuck_in_the_same_call(**options):
    s = stoke(**options)
    loss = s.model(torch.ones(2, 2)).mean()
    loss.register_hook(lambda _: time.sleep(FOR_EVER * s.rank))
    s.backward(loss)


def stuck_in_torch_distributed(**options):
    """On all ranks and in the backward's thread, as when NCCL cannot connect a new group."""
    s = stoke(**options)
    group = dist.new_group(backend="gloo")
    loss = s.model(torch.ones(2, 2, device=s.device)).mean()
    loss.register_hook(lambda _: dist.recv(torch.zeros(1), 1 - s.rank, group))
    s.backward(loss)


def exits_in_with(**options):
    atexit.register(lambda: print("standing" if dist.is_initialized() else "destroyed"))
    with stoke(**options):
        sys.exit(0)


def all_raise(closing=False, **options):
    s = stoke(**options)
    with s if closing else contextlib.nullcontext():
        s.barrier()
        raise ValueError("the script's own message")


def own_error_that_names_gloo(**options):
    s = stoke(**options)

    def refuse(_):
        raise RuntimeError("my gloo plug-in timed out")

    loss = s.model(torch.ones(2, 2)).mean()
    if s.rank == 1:
        loss.register_hook(refuse)
    s.backward(loss)
    s.step()


def never_starts(who, **options):
    mark()
    if os.environ["RANK"] != str(who):
        stoke(**options)


def different_models(**options):
    mark()
    stoke(width=3 + int(os.environ["RANK"]), **options)


def slow(timeout, **options):
    """In all, longer than the time-out."""
    s = stoke(timeout=timeout, **options)
    for _ in range(3):
        time.sleep(s.rank * timeout * 0.4)
        train(s, 1)
    print("steps", s.optimizer_steps)


def works_on_alone(timeout, who=0, abruptly=False, **options):
    s = stoke(timeout=timeout, **options)
    train(s, 3)
    if s.rank == who:
        time.sleep(timeout + 2)
        print("steps", s.optimizer_steps)
    elif abruptly:
        os._exit(0)


def calls_do_not_block(timeout, stops):
    """As under NCCL: the call returns at once, and the rank is blocked some time after it."""
    status = StokeStatus(2, 1, None, False, None, None, False, False, False, None)
    rank = status.ranks.rank
    store = rendezvous.open_store(status)
    lockstep = Lockstep(store, rank, 2, timeout, store_on_main=True, asynchronous=True)
    for _ in range(5 if stops and rank else 6):
        with lockstep.call("step()", timeout, ends_update=True):
            pass
    mark()
    time.sleep(FOR_EVER if stops else (timeout + 2) * (rank == 0))
    lockstep.close()


def counts_store_calls(**options):
    """Every method of a store that Python code calls on this thread passes through here."""
    calls = []

    def counting(method):
        def counted(*args):
            if threading.current_thread() is threading.main_thread():
                calls.append(method)
            return method(*args)

        return counted

    for name, method in list(vars(dist.Store).items()):
        if callable(method) and not name.startswith("_"):
            setattr(dist.Store, name, counting(getattr(dist.Store, name)))
    s = stoke(steps=0, grad_accum_steps=2, **options)
    for steps in (8, 40):
        calls.clear()
        for _ in range(steps):
            train(s, 1)
            s.all_reduce(1.0)
        print("calls", len(calls))


def reports_its_place(**options):
    if "--early-horovod" in sys.argv:
        import horovod.torch as hvd

        hvd.init()
    s = stoke(**options)
    sockets = psutil.Process().net_connections()
    listening = {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}
    weights = torch.cat([p.detach().flatten() for p in s.model_access.parameters()])
    together = bool((s.gather(weights[None]) == weights).all())
    words = [s.rank, s.world_size, s.local_rank, s.backend, together, *sorted(listening)]
    sys.stdout.write(f"place {' '.join(map(str, words))}\n")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    gc.freeze()  # for a quick exit
