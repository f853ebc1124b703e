"""The planner, the scheduler and their state: functions over arrays, which numba compiles."""
