"""A sweep: expand the overrides, plan every job, then run the plan."""
