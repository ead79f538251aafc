"""References, probes and stand-ins that the tests share."""
