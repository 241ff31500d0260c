"""A learner's results and hints, kept from day to day. No grader reads them."""
