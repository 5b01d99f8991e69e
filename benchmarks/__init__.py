"""Speed and memory, side by side with other ways to do the same work. See docs/benchmarks.md."""
