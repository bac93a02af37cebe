import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from crosscoders.sparse import CsrPattern


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9), st.floats(0, 1), st.integers(0, 99))
def test_sparse_products_equal_dense_ones(height, width, density, seed):
    torch.manual_seed(seed)
    matrix = torch.randn(height, width) * (torch.rand(height, width) < density)
    rows, columns = matrix.nonzero().T.contiguous()
    pattern, values = CsrPattern.of(rows, columns, height), matrix[rows, columns]
    left, right = torch.randn(height, 3), torch.randn(width, 3)
    transposed, order = pattern.transposed(width)
    torch.testing.assert_close(pattern.matmul(values, right), matrix @ right)
    torch.testing.assert_close(transposed.matmul(values[order], left), matrix.T @ left)
    torch.testing.assert_close(pattern.sums(values), matrix.sum(1))
    torch.testing.assert_close(pattern.sampled_matmul(left, right), (left @ right.T)[rows, columns])
