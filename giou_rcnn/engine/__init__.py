"""Train and score a model. Start reading at job.py."""
