"""The backend of real hosts, on which nothing is emulated.

torchrun starts a host agent on each machine. The agents keep in step through a `rendezvous` at torchrun's store,
and each takes a `survey` of its host. Rank 0 then gives the orders through `backend`.
"""
