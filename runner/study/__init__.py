"""The study: it tunes each entry's rate, and says which entry is best and how sure that is.

`space` reads what was asked, `planner` chooses the next trials, a backend trains them, and `store`
logs what came of each. `driver` is the loop that joins those.
"""
