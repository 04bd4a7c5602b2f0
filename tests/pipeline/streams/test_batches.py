import itertools

from pipeline.streams.transport.connection import MAX_ARGUMENTS, MAX_COMMAND_BYTES, bounded


def test_batches_keep_whole_rows_in_order_and_stay_under_the_argument_limit():
    rows = [(str(number), number, b"body") for number in range(5000)]
    batches = list(bounded(rows))
    assert [row for batch in batches for row in batch] == rows
    assert [len(batch) for batch in batches] == [1300, 1300, 1300, 1100]
    assert MAX_ARGUMENTS < 3999


def test_a_row_over_the_byte_limit_goes_alone():
    half, large = (bytes(MAX_COMMAND_BYTES // 2),), (bytes(MAX_COMMAND_BYTES + 1),)
    assert [len(batch) for batch in bounded([half, half, half, large, half])] == [2, 1, 1, 1]
    assert [len(batch) for batch in bounded([("é" * (MAX_COMMAND_BYTES // 3),)] * 2)] == [1, 1]


def test_no_rows_make_no_batch_and_endless_rows_are_read_lazily():
    assert list(bounded([])) == []
    assert len(next(bounded(itertools.repeat(("id",))))) == MAX_ARGUMENTS
