"""`make bench`: trainkeel beside its peers. docs/benchmarks.md has the method."""
