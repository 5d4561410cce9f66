"""Which layouts fit, worked out from the real model and schedules, with no framework."""
