"""A model behind HTTP. A request passes connection.py, app.py, uploads.py and batcher.py, in that order.

Nothing else in `runtime` imports this, so predicting needs none of the server's libraries.
"""
