"""Reading other trainers' results: their logs, tables of runs, and printed scores."""
