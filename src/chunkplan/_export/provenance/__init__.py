"""What a pipeline reads and does, in a form that outlasts the process."""
