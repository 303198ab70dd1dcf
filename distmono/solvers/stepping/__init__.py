"""The parts of `evolve`: what a run consists of, and the ways of taking its steps on the mesh."""
