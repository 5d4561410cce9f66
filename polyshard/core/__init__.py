"""The backend contract, and everything that is written once on top of it."""
