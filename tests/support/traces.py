"""Reads the trace that `trtstack bench --profile` writes."""

import json


def read_tracks(path):
    """{track's name: [(step, its parts)]}. Checks that steps are in order, and parts fill them."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = {name: [] for name in names.values()}
    for event in (event for event in events if event["ph"] == "X"):
        steps = tracks[names[event["tid"]]]
        if event["cat"] == "step":
            steps.append((event, []))
        else:
            steps[-1][1].append(event)
    for steps in tracks.values():
        now = 0
        for step, parts in steps:
            assert step["ts"] >= now
            now = step["ts"]
            for part in parts:
                assert part["ts"] == now and part["dur"] > 0
                now += part["dur"]
            assert parts and now == step["ts"] + step["dur"]
    return tracks
