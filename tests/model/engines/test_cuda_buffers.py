from model.engines.cuda_buffers import get_capture_batch_sizes, get_padded_batch_size


def test_capture_batch_sizes_end_in_max_batch():
    assert [get_capture_batch_sizes(n) for n in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]


def test_batch_is_padded_to_next_captured_size():
    assert [get_padded_batch_size(n, 30) for n in (1, 3, 9, 16, 25)] == [1, 4, 12, 16, 30]
