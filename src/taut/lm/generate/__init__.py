"""Generate tokens: the engine, sampling, grammars, speculation and the scheduler."""
