"""A small reader for each way in which people lay out images and labels. `decision` weighs what they find."""
