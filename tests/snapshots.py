"""A state like a recurrent layer's: of a fixed size, and able to go back only to its snapshots."""

from taut.lm.state.sequence import Cache, State


class Counter(State):
    """It counts the tokens that it has seen, which no rewind can take back except through a snapshot."""

    nbytes = 1000

    def __init__(self):
        self.count, self.snapshots = 0, {0}

    def fork(self):
        other = Counter()
        other.count, other.snapshots = self.count, {*self.snapshots}
        return other

    def reserve(self, count, segment):
        assert segment is None or segment.position == self.count, "the state and the sequence have parted"

    def advance(self, count):
        self.count += count

    def snapshot(self):
        self.snapshots.add(self.count)

    def rewind_point(self, length):
        return max(point for point in self.snapshots if point <= length)

    def rewind(self, length):
        assert length in self.snapshots
        self.count, self.snapshots = length, {point for point in self.snapshots if point <= length}


class CounterCache(Cache):
    fields, used_bytes = property(lambda self: {}), 0

    def new_states(self):
        return [Counter()]

    def bytes_for(self, length):
        return Counter.nbytes
