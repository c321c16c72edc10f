"""The kinds of change that a job is made of. `base` says what a step is, and `pipeline.plan` lists them in order."""
