"""The step, the scheduler and the page pool."""
