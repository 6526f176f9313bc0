"""Structure and parameter learning. `learner.learn` is the entry point."""
