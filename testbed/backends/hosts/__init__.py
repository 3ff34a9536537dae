"""Trials on real hosts. torchrun starts a host agent on each, and the agents meet at torchrun's store."""
