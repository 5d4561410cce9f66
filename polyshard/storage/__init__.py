"""Files on disk and on the hub: finding them, caching results, and writing durably."""
