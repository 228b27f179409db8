"""Starting ranks on one node or many: launcher -> node -> rank.

A `JobSpec` goes down that chain, by ssh and then through the node's folder. A `JobResult` comes up.
"""
