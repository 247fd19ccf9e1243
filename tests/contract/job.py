"""What a case works with: a Stoke on the backend under test, and plain torch beside it."""

import contextlib
import math
import os
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from contract.models import INPUTS, OUTPUTS, Net
from stoke_like import ClipGradConfig, ClipGradNormConfig, Stoke, StokeError
from stoke_like.status import BACKENDS, detect_ranks

TOLERANCE = 1e-5
BATCH = 4


def sgd(model):
    """Adam, like an active norm clip, would hide a gradient of the wrong size."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.05)


def adamw_in_groups(model):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 0.003}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, eps=1e-6)


def decay(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=10)


def mse(model, x, y, rank):
    return F.mse_loss(model(x).float(), y)


def distance(first, second):
    gaps = [first[key].cpu().cdouble() - second[key].cpu().cdouble() for key in first]
    squares = [gap.abs().square().sum() for gap in gaps]
    return float(sum(squares).sqrt())


def public_call_in(error):
    """The member of Stoke through which `error` came. The constructor is called "Stoke"."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(frame.f_locals.get("self"), Stoke):
            return frame.f_code.co_name.replace("__init__", "Stoke")
    return None


class Job(contextlib.ExitStack):
    """One case's run on one rank. Leaving it closes the Stokes that it has made."""

    def __init__(self, backend, folder, mesh=None):
        super().__init__()
        self.mesh = mesh or {}
        self.backend, self.info, self.folder = backend, BACKENDS[backend], folder
        ranks = detect_ranks()
        self.rank, self.world = ranks.rank, ranks.world_size
        sharing = math.prod(self.mesh.values())
        self.data_rank, self.data_world = self.rank // sharing, self.world // sharing
        self.expects_an_error, self._stokes = False, []
        self.callback(self._stokes.clear)
        self.shards_parameters = self.info.stage == 3
        on_gpu = os.environ.get("STOKE_GPU") == "1"
        self.device = torch.device("cpu")
        if on_gpu:
            self.device = torch.device("cuda", self.rank % torch.cuda.device_count())
        # Convolutions would otherwise be rounded to ten bits on recent GPUs.
        torch.backends.cudnn.allow_tf32 = False

    def model(self, build=Net, seed=0):
        torch.manual_seed(seed)
        return build()

    def stoke(self, model=None, optimizer=sgd, **options):
        options = {"batch_size_per_device": BATCH, "verbose": False, "timeout": 60} | options
        options = {"backend": self.backend} | self.mesh | options
        model = self.model() if model is None else model
        self._stokes.append(Stoke(model, optimizer, **options))
        return self.enter_context(self._stokes[-1])

    def start_group(self, **options):
        """As a script does that makes the process group itself."""
        dist.init_process_group(
            "nccl" if self.device.type == "cuda" else "gloo",
            init_method=f"file://{self.folder}.store",
            rank=self.rank,
            world_size=self.world,
            **options,
        )
        self.callback(dist.destroy_process_group)

    def samples(self, count, seed=0):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(count, INPUTS, generator=generator)
        return x.to(self.device), torch.randn(count, OUTPUTS, generator=generator).to(self.device)

    def windows(self, lengths, size=lambda step, rank: BATCH):
        """For each window, for each micro-step, each data rank's (x, y)."""
        ranks = range(self.data_world)
        steps = iter(range(sum(lengths)))
        return [
            [
                [self.samples(size(step, rank), 100 * step + rank) for rank in ranks]
                for step in [next(steps) for _ in range(length)]
            ]
            for length in lengths
        ]

    def train(self, s, windows, loss=mse, weighted=False):
        results = []
        for window in windows:
            for batches in window:
                x, y = batches[s.data_rank]
                s.backward(loss(s.model, x, y, s.data_rank), weight=len(x) if weighted else None)
                result = s.step()
            results.append(result if len(window) == s.grad_accum else s.flush())
        return results

    def plain(self, model, windows, loss=mse, optimizer=sgd, grad_clip=None, scheduler=None):
        """Plain torch in one process. Returns the gradient norms before clipping."""
        model.to(self.device)
        optimizer, norms = optimizer(model), []
        scheduler = scheduler and scheduler(optimizer)
        for window in windows:
            parts = [(*batch, rank) for batches in window for rank, batch in enumerate(batches)]
            x, y = (torch.cat([part[index] for part in parts]) for index in (0, 1))
            optimizer.zero_grad()
            if loss is mse:
                mse(model, x, y, 0).backward()
            else:
                sum(loss(model, *p) * len(p[0]) / len(x) for p in parts if len(p[0])).backward()
            if isinstance(grad_clip, ClipGradNormConfig):
                norm = torch.nn.utils.clip_grad_norm_(
                    model.parameters(), grad_clip.max_norm, grad_clip.norm_type
                )
                norms.append(float(norm))
            elif isinstance(grad_clip, ClipGradConfig):
                torch.nn.utils.clip_grad_value_(model.parameters(), grad_clip.clip_value)
            optimizer.step()
            if scheduler:
                scheduler.step()
        return norms

    def compare(self, build=Net, windows=None, loss=mse, optimizer=sgd, weighted=False, **options):
        """Train both ways, and require the same weights. Returns the Stoke."""
        windows = windows or self.windows([options.get("grad_accum_steps", 1)] * 4)
        s = self.stoke(self.model(build), optimizer, **options)
        results = self.train(s, windows, loss, weighted)
        model = self.model(build)
        clip, scheduler = options.get("grad_clip"), options.get("scheduler")
        norms = self.plain(model, windows, loss, optimizer, clip, scheduler)
        assert all(results) and s.optimizer_steps == len(windows)
        if norms:
            assert [result.grad_norm for result in results] == pytest.approx(norms, rel=1e-4)
        self.same_weights(s, model)
        assert distance(model.state_dict(), self.model(build).state_dict()) > 100 * TOLERANCE
        return s

    def weights(self, s):
        return s.broadcast(s.full_state_dict())

    def same_weights(self, s, model):
        expected = {key: value.cpu() for key, value in model.state_dict().items()}
        got = self.weights(s)
        assert list(got) == list(expected)
        torch.testing.assert_close(dict(got), expected, atol=TOLERANCE, rtol=0)
        # What each rank computes with, and not only the masters.
        if isinstance(model, Net):
            x, _ = self.samples(3, seed=77)
            s.model_access.eval()
            with torch.no_grad():
                torch.testing.assert_close(s.model(x), model.eval()(x), atol=1e-4, rtol=0)
            s.model_access.train()
            model.train()

    def refused(self, *words):
        """Expect an error on every rank that has all these words."""
        self.expects_an_error = True
        return pytest.raises(StokeError, match="(?s)" + "".join(f"(?=.*{w})" for w in words))

    @contextlib.contextmanager
    def refused_if(self, condition, *words, at, after=0):
        """Around a loop that is either right or refused, and then at the right moment.

        `at` is the member of Stoke that raises, or None for code of the script's own. `after` is
        the number of updates that the job's Stokes have applied by then.
        """
        if not condition:
            yield
            return
        with self.refused(*words) as caught:
            yield
        moment = public_call_in(caught.value), sum(s.optimizer_steps for s in self._stokes)
        assert moment == (at, after), moment
