"""The checker's abstract domain, with its join and its widening.

It follows Cheng, Atkinson, Baudart, Mandel and Carbin, "Inference Plans for Hybrid Particle Filtering"
(POPL 2025). An abstract state is a `StateShape`: a graph of abstract random variables (`Var`) and the live
values. The five classes are in `planppl.symbolic.abstract_values`, since the tracer computes with them.

The paper    Here
-----------  -----------------------------------------------------------------------------------------------
UnkC         `UnkC`, from `Trace.make_unknown`.
UnkE(S)      `UnkE`: the join of expressions with no common form, or a reduction over an unknown length.
UnkD(S)      `UnkD` for an empty S: a node whose edges were dropped, or a PSDD, which is never loaded.
             Otherwise a `Node` with an `UnkE` parameter.
TopE         `TopE`: the work limit is reached, or a bit is read from a PSDD that the checker cannot identify.
TopD         `TopD`: a joined state has forced a sample that an execution may not make.
join         `join.join_states` for states and distributions, `scalar_join.ScalarJoiner` for expressions,
             and `abstract_values.join_tops` for the top elements.
order        That of the join: `new` is below `old` if `join_states` returns the shape of `old`.
             A literal is below `UnkC`, `exp(x)` and `x` are below `UnkE({x})`, and `TopE` is above all.
widening     `widening.Widener.widen_state`, with `list_summaries` for lists and `stack_folding` for
             recursion. Both compare values by their `signatures`.
fixpoint     `planppl.checker.fixpoint.FixpointAnalysis`, whose transfer function is the tracer.

The differences from the paper:

- An `UnkC` has an identity, and is either uniform or varying. Every other IR node is an unknown constant too.
  A shape stores each as a `Slot`, and stores an `UnkD` as its family and a slot for each parameter.
- Between an expression and `UnkE` lie the forms that the conjugacy rules distinguish (`ExpressionKind`), and
  choices among those under unknown masks. So the join of `UnkE({x, y})` and `x + y` is a choice of the two.
- An unknown distribution keeps its family. Variables of different families are not joined: both stay in the
  graph, and a value that may be either becomes a choice.
- `TopE` and `TopD` are never stored in a state. `FixpointAnalysis.top` is the join of those reached,
  and determines which annotations are unproved.
- States are joined only after `widening.WIDENING_DELAY` shapes at one program point. The join bounds the
  number of variables, and the size of an expression (`scalar_join.MAX_PATTERN_OPERATIONS`), so it is also
  their widening.
"""
