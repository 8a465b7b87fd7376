import torch

from wsod_fss.serialization.checkpoints import SkipDefaultInit


def test_skip_default_init_affects_only_parameters():
    state = torch.get_rng_state()
    with SkipDefaultInit():
        torch.nn.Linear(4, 4, bias=False)
        assert torch.equal(torch.get_rng_state(), state)
        assert torch.nn.init.kaiming_uniform_(torch.zeros(4, 4)).any()
