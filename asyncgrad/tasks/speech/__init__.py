"""Decode windows of speech with Whisper, many calls to a step."""
