"""The Python interface, on which the command line is built. `planppl` exports its public names.

`model.Model` is the entry point. It validates the keywords of a call (`call_options`), and passes them with
its `LoadedProgram` to `dispatch`, `tuning` or `simulation`. These return the objects of `results`.
"""
