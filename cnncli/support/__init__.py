"""Plumbing shared by every layer: files, text, progress and facts about the machine."""
