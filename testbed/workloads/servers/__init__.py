"""Parameter servers: ranks that compute nothing, sum the workers' gradients, and send the sums back.

`plan` turns any scheduler's all-reduces into pushes and pulls, and `workload` describes the traffic that results.
docs/servers.md has the user's view.
"""
