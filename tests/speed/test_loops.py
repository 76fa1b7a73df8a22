import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

from giou_rcnn.speed.cpu.elementwise import finish, scaled_as


def test_rounding_to_bf16_is_torchs_for_every_kind_of_number():
    every_bf16 = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    # Exact, just under a tie, a tie, just over one, and the largest remainder.
    remainders = torch.tensor([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = (every_bf16 + remainders[:, None]).view(torch.float32)[:, :, None, None]
    rounded = scaled_as(values, torch.ones(5), torch.bfloat16)
    # The CPU's own instruction flushes a subnormal number to zero.
    flushed = (values.abs() < torch.finfo(torch.float32).tiny) & (rounded == 0)
    expected = values.bfloat16().masked_fill(flushed, 0)
    torch.testing.assert_close(rounded, expected, rtol=0, atol=0, equal_nan=True)
    widened = scaled_as(rounded, torch.ones(5), torch.float32)
    torch.testing.assert_close(widened, rounded.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("relu", [False, True])
def test_finishing_matches_torch_and_keeps_nan(layout, relu):
    torch.manual_seed(0)
    y, residual = torch.randn(2, 2, 37, 3, 5)
    scale, shift = torch.randn(2, 37, 1, 1)
    y[1, 4, 2, 3] = torch.nan
    expected = y * scale + shift + residual
    actual = finish(y.clone(memory_format=layout), scale.flatten(), shift.flatten(), residual, relu)
    torch.testing.assert_close(actual, expected.relu() if relu else expected, equal_nan=True)


def test_shapes_that_do_not_fit_raise_before_a_loop_reads_past_them():
    y = torch.zeros(2, 4, 3, 5)
    for shift, residual in (torch.zeros(3), None), (None, torch.zeros(2, 4, 2, 5)):
        with pytest.raises(RuntimeError, match="must match"):
            finish(y, None, shift, residual, relu=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("channels", [1, 31, 32, 33, 70])
def test_a_loop_writes_nothing_past_a_rows_end(channels, dtype):
    images = torch.ones(3, 2, 2, channels, dtype=dtype).permute(0, 3, 1, 2)
    finish(images[1:2], None, torch.arange(channels).to(dtype), None, relu=False)
    assert (images[1] == 1 + torch.arange(channels)[:, None, None]).all()
    assert (images[::2] == 1).all()


def test_loops_give_the_same_results_on_a_cpu_without_vector_extensions(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "rounding or rows_end"]
    subprocess.run([*command, "-p", "no:cacheprovider"], env=environment, check=True)


def _doubles_on_one_thread():
    torch.set_num_threads(1)
    doubled = finish(torch.ones(2, 4, 3, 5), torch.full((4,), 2.0), None, None, relu=False)
    assert (doubled == 2).all()
    assert torch.get_num_threads() == 1


def test_loops_run_in_a_forked_child_and_keep_its_thread_count():
    finish(torch.ones(2, 4, 3, 5), None, None, None, relu=False)
    child = multiprocessing.get_context("fork").Process(target=_doubles_on_one_thread)
    child.start()
    child.join(60)
    assert child.exitcode == 0
