"""Finds what a later torch changes in the vectors, in the form that Vectors.java reads."""

import json

FILES = ("scaler.json", "autocast.json", "operators.json")


def changes_between(old_files, new_files):
    """Takes the content of each file by its name. The result has one step on each line."""
    changes = {"torch": json.loads(new_files[FILES[0]])["torch"], "files": {}}
    for file in FILES:
        old, new = (
            {case["name"]: case for case in json.loads(files[file])["cases"]}
            for files in (old_files, new_files)
        )
        changes["files"][file] = {
            "removed": [name for name in old if name not in new],
            "added": [case for name, case in new.items() if name not in old],
            "changed": {
                name: steps
                for name in old
                if name in new and (steps := changed_steps(old[name], new[name]))
            },
        }
    return json.dumps(changes, separators=(",", ":")).replace('{"request"', '\n{"request"') + "\n"


def changed_steps(old, new):
    """A step is found by its request and not by its place, so that the case can still grow."""
    by_request = {
        json.dumps(after["request"]): after
        for before, after in zip(old["steps"], new["steps"], strict=True)
        if json.dumps(before) != json.dumps(after)
    }
    rebuilt = [by_request.get(json.dumps(step["request"]), step) for step in old["steps"]]
    assert rebuilt == new["steps"], f"Give {old['name']} a form for the later torch."
    return list(by_request.values())
