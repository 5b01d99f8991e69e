"""Results in, verdicts out, as data. No prose and no drawing."""
