"""A loader with a batch size of its own."""

import pytest
import torch.nn.functional as F
from samples.saved_runs import dataset, stoke

from stoke_like import StokeWarning

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "4"])
def test_a_bad_size(size):
    with stoke() as s, pytest.raises(ValueError, match="batch_size must be a whole number"):
        s.DataLoader(range(8), batch_size=size)


def test_a_batch_sampler_excludes_it():
    with stoke() as s, pytest.raises(ValueError, match="Leave batch_size out"):
        s.DataLoader(range(8), batch_sampler=[[0, 1]], batch_size=2)


def test_it_resumes_with_another_size_and_progress_counts_its_batches(tmp_path, capsys):
    with stoke() as s:
        loader = s.DataLoader(range(13), batch_size=4)
        assert (len(loader), loader.batch_size, s.batch_size) == (4, 4, 2)
        for batch in loader:
            s.backward(s.model(dataset()[batch][1]).mean())
            s.step()
            s.save(tmp_path)
            break
    with stoke() as s:
        s.resume(tmp_path)
        rest = [batch.tolist() for batch in s.progress(s.DataLoader(range(13), batch_size=5))]
    assert rest == [[4, 5, 6, 7, 8], [9, 10, 11, 12]]
    assert "3/3 batches" in capsys.readouterr().err


def test_only_training_on_it_warns_of_a_global_batch_size():
    with stoke(global_batch_size=4) as s:
        for size in (None, 2, 3):
            for _, x, _ in s.DataLoader(dataset(), batch_size=30):
                s.model(x)
            for _, x, y in s.DataLoader(dataset(), batch_size=size):
                loss = F.mse_loss(s.model(x), y)
                if size == 3:
                    with pytest.warns(StokeWarning, match="not have global_batch_size") as said:
                        s.backward(loss)
                    assert said[0].filename == __file__
                else:
                    s.backward(loss)
                break
