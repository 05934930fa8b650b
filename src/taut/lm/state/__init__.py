"""The paged KV cache: how tokens are encoded, which are retained, and where idle ones rest."""
