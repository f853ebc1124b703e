"""Recordings of where drafts are accepted, which the simulator replays."""
