"""`report.html`: what a run did, what its model predicts, and what is wrong with it."""
