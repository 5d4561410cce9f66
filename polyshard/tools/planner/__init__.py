"""The planner, which finds the layouts that fit and estimates their memory and time.

It runs the real model and schedules on shapes alone, so it needs no framework.
"""
