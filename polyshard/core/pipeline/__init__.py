"""Pipeline parallelism: placing blocks on stages, and running their passes in order."""
