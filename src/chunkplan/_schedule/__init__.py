"""The scheduler: a synchronous state machine, and the threads that drive it."""
