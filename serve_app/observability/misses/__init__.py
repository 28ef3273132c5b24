"""Why a request did or did not reuse the cache."""
