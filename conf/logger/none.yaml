# The report and metrics.json are still written.
_target_: null
