from model.engines.cuda_decoding import split_into_chunks


def test_chunks_hold_at_most_max_pixels_or_one_image():
    chunks = split_into_chunks([12, 4, 6, 1, 12, 3], max_pixels=10)
    assert list(map(list, chunks)) == [[0], [1, 2], [3], [4], [5]]
