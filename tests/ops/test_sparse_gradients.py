import pytest
import torch

from bitlean import optim
from tests.helpers import VARIANTS, assert_same, make, parameter, relative_error, train, twin

OPTIONS = [
    {},
    {"optim_bits": 32},
    {"block_wise": False},
    {"skip_zeros": True, "max_unorm": 0.01, "percentile_clipping": 30},
]


@pytest.mark.sampled(7)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("width", [7, 300])
@pytest.mark.parametrize("variant", VARIANTS)
def test_only_the_touched_rows_move(variant, width, options):
    table = torch.nn.Embedding(700, width, sparse=True)
    start, dense = twin(table.weight), twin(table.weight)
    options = {**options, "weight_decay": 0.01}
    sparse_optimizer = make(variant, table.parameters(), **options)
    dense_optimizer = make(variant, [dense], **options | {"skip_zeros": True, "optim_bits": 32})
    for rows in ([3, 3, 699], [0, 3, 40], [], [699, 4]):
        before = table.weight.detach().clone()
        table.zero_grad()
        (
            table(torch.tensor(rows, dtype=torch.long)) * torch.randn(len(rows), width)
        ).sum().backward()
        dense.grad = table.weight.grad.to_dense()
        sparse_optimizer.step()
        dense_optimizer.step()
        assert (table.weight != before).any(dim=1).nonzero().flatten().tolist() == sorted(set(rows))
    limit = 1e-6 if options.get("optim_bits") == 32 else 0.1
    assert relative_error(table.weight - start, dense - start) < limit


def test_the_state_of_other_rows_keeps_its_bits(kernels):
    param = parameter(100, 64)
    optimizer = optim.AdamW8bit([param])
    train(optimizer, 3)
    before = {key: value.clone() for key, value in optimizer.state[param].items() if value.ndim}
    param.grad = (param.grad * (torch.arange(100) == 0)[:, None]).to_sparse(1)
    optimizer.step()
    for key, old in before.items():
        assert_same(optimizer.state[param][key][1:], old[1:])


@pytest.mark.parametrize("shape", [(), (5000,), (90, 5, 11), (900, 5)])
@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_that_are_sparse_in_every_dimension(shape, transposed):
    values = torch.ones(shape[::-1]).permute(tuple(range(len(shape)))[::-1])
    param = torch.nn.Parameter(values if transposed else values.contiguous())
    grad = torch.randn(shape).round() if shape else torch.ones(())
    param.grad = grad.to_sparse()
    optim.SGD8bit([param], lr=1, momentum=0.9).step()
    assert_same(param.detach(), 1 - grad)
