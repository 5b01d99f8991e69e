"""What a study of several tasks says of them together. Their scores are never averaged."""

from runner.analysis.study_result import StudyEntry, StudyResult, task_label
from runner.report.formatting import listing, score


def headline(study: StudyResult) -> str:
    return ("Forecast. " if study["forecast"] else "") + _across_tasks(study)


def _across_tasks(study: StudyResult) -> str:
    tasks = study["tasks"]
    if study["recommended"]:
        state = "Use" if study["status"] == "completed" else "Not finished. So far,"
        return (
            f"{state} {study['recommended']}: it is within the margin on every task, tuned for "
            "each. That holds with 95% confidence."
        )
    leaders: dict[str, list[StudyResult]] = {}
    for task in tasks:
        if not task["declined"]:
            leaders.setdefault(task["recommended"] or "nothing", []).append(task)
    places = [
        f"{label} {'wins' if all(task['decided'] for task in own) else 'leads'} on "
        + listing([task_label(task["task"]) for task in own], most=None)
        for label, own in leaders.items()
    ]
    if declined := [task_label(task["task"]) for task in tasks if task["declined"]]:
        places.append(f"there is no forecast for {listing(declined, most=None)}")
    text = f"No entry has been shown to be within the margin on every task: {'; '.join(places)}."
    worse = [{e["label"] for e in task["entries"] if e["verdict"] == "worse"} for task in tasks]
    if set().union(*worse) == set(_labels(study)):
        text += " Every entry is worse than another on some task."
    if undecided := [task_label(task["task"]) for task in tasks if not task["decided"]]:
        text += f" Undecided: {listing(undecided)}."
    return text


def table(study: StudyResult) -> tuple[list[str], list[list[str]]]:
    """The headings, and a row for each entry: on each task, its score, interval and verdict."""
    headings = ["entry", *(task_label(task["task"]) for task in study["tasks"])]
    rows = []
    for label in _labels(study):
        own = [[e for e in task["entries"] if e["label"] == label] for task in study["tasks"]]
        rows.append([label, *(_cell(study, *found) if found else "" for found in own)])
    return headings, rows


def caption(study: StudyResult) -> str:
    better = "lower" if study["mode"] == "min" else "higher"
    return (
        f"Final {study['metric']} of each entry on each task ({better} is better), with its 95% "
        "interval. Each was tuned for that task."
    )


def _labels(study: StudyResult) -> list[str]:
    return list(dict.fromkeys(e["label"] for task in study["tasks"] for e in task["entries"]))


def _cell(study: StudyResult, entry: StudyEntry) -> str:
    if entry["mean"] is None or not entry["ci95"]:
        return "no forecast" if study["forecast"] else "no score"
    # An accuracy above 1 is a percentage already.
    unit = "" if entry["mean"] > 1 else study["metric"]
    mean, low, high = (score(unit, value) for value in (entry["mean"], *entry["ci95"]))
    return f"{mean} ({low} to {high}), {entry['verdict'].replace('_', ' ')}"
