"""pipeline.*: training in stages on disjoint meshes, queued as a job queues it."""
