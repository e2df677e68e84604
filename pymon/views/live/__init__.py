"""`pymon watch`: `board` holds a live job's latest rows; `screen` and `stream` show them."""
