"""Runs a program on data and summarizes its posterior.

`methods` dispatches to an inference method. Every method consists of one or more *passes*: executions of the
program over the data by a population of particles (`smc`). A *static parameter* is a sampled variable that is
created before the first conditioning loop and the first `yield`; the other variables are *time-varying*.
"""
