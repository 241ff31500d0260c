"""The files that learning management systems give and take. Nothing here knows the gradebook."""
