"""The plan checker, which proves by abstract interpretation that no run samples a `symbolic` variable.

It runs the tracer without data, on the abstract domain that `domain` describes, with its join and widening.

- `verdicts` is the entry point, and `variables` maps the names in a plan to sample sites, with `assignments`.
- `automatic_plan` decides which unannotated parameters are sampled.
- `fixpoint` computes the reachable abstract states, and `analysis_passes` chooses its precision.
- `abstract_host`, `abstract_interpreter` and `abstract_graph` adapt the tracer to abstract states.
- `messages` explains a rejected plan, and `plan_search` finds fixes and maximal plans.
"""
