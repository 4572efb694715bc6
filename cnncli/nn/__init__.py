"""Networks in torch: built, augmented, stored and exported."""
