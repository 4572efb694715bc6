"""The one place that weighs what the readers found.

A table that labels the images beats their folders and file names. Where the evidence leaves two readings, it
refuses and shows both.
"""
