"""What the local servers share: who may connect, running uvicorn, and the stylesheet.

Nothing else in `runtime` imports this, so predicting needs neither FastAPI nor uvicorn.
"""
