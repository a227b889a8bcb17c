from umbel.strategies import Allocation, Allocator, Work


class FlatOut(Allocator):
    """Every device at its top frequency and power."""

    def allocate(self, work: Work) -> Allocation:
        return work.flat_out()
