"""The front's bound on responses that clients have not read."""

from triton_omni.triton.front.calls import Calls
from triton_omni.triton.watch import Watch

MIB = 2**20


def test_the_client_that_has_waited_longest_pays_and_one_that_reads_loses_nothing(tmp_path):
    watch = Watch.create(tmp_path / "watch")
    calls, cut = Calls(watch, 10 * MIB), []
    deaf, stuck, reader = (calls.open(lambda: None, lambda name=name: cut.append(name)) for name in "dsr")
    for _ in range(30):
        calls.add(deaf, bytes(MIB // 10))
    calls.add(stuck, bytes(3 * MIB))
    calls.add(reader, bytes(5 * MIB))
    assert (deaf.error.status, stuck.error, cut, watch.hung_up()) == (429, None, [], {deaf.id})
    calls.add(reader, bytes(4 * MIB))
    assert (stuck.error.status, cut) == (429, ["s"])  # its response cannot be taken back otherwise

    calls.add(deaf, bytes(MIB))
    for call in (deaf, stuck, reader):
        calls.triton_ended(call)
    for size in (5 * MIB, 4 * MIB):
        assert calls.peek(reader) == (bytes(size), True)
        calls.written(reader)
    assert (calls.unread_bytes, reader.error, watch.hung_up()) == (0, None, set())
