"""Performance: the kernels alone, the engine, a worker process, and the sweep of tile shapes."""
