import pytest
import torch

from mvdet.engine.optim import Muon, orthogonalise_matrices
from mvdet.precision import fast_dtype

SHAPES = [(8, 24), (8, 8), (8, 24), (24, 8)]


@pytest.mark.parametrize("learning_rate", [0.02, torch.tensor(0.02)], ids=["float", "tensor"])
def test_muon_matches_torch(learning_rate):
    initial = [torch.randn(shape) for shape in SHAPES]
    actual = [matrix.clone().requires_grad_() for matrix in initial]
    expected = [matrix.clone().requires_grad_() for matrix in initial]
    optimizer = Muon(actual, learning_rate, weight_decay=0.1)
    reference = torch.optim.Muon(expected, 0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        for matrix, expected_matrix in zip(actual, expected, strict=True):
            matrix.grad = torch.randn_like(matrix)
            expected_matrix.grad = matrix.grad.clone()
        optimizer.step()
        reference.step()
    for matrix, expected_matrix, initial_matrix in zip(actual, expected, initial, strict=True):
        # The reference rounds to bfloat16.
        assert (matrix - expected_matrix).norm() < 0.03 * (expected_matrix - initial_matrix).norm()


def test_orthogonalise_matrices_normalises_each_matrix_and_keeps_zeros():
    matrices = torch.randn(3, 8, 24) * torch.tensor([1e-4, 1e3, 0])[:, None, None]
    result = orthogonalise_matrices(matrices)
    assert (torch.linalg.svdvals(result[:2]) - 1).abs().max() < 0.35
    assert not result[2].any()


@pytest.mark.parametrize(
    ("has_instructions", "aten_capability", "onednn_isa", "expected"),
    [
        (True, "AVX512", "", torch.bfloat16),
        (True, "AVX512", "AVX512_CORE_AMX", torch.bfloat16),
        (True, "AVX512", "avx2", torch.float32),
        (True, "AVX2", "", torch.float32),
        (False, "AVX512", "", torch.float32),
    ],
)
def test_fast_dtype_follows_instruction_set_limits(
    monkeypatch, has_instructions, aten_capability, onednn_isa, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: aten_capability)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", onednn_isa)
    assert fast_dtype(torch.device("cpu")) == expected
