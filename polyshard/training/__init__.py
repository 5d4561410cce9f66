"""From a run config to ranks that train."""
