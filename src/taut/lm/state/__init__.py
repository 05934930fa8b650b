"""Keep what a sequence remembers of its tokens: the state interface, KV pages, eviction and offloading."""
