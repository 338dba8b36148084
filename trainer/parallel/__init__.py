"""Data-parallel training. `node.run_node` starts a node's ranks, and `engine.Engine` is their one loop.

Every rank runs the same loop over the same plan. Rank 0 leads: an update is committed once rank 0 has
applied it, and whenever the group changes, the others adopt its state.
"""
