"""The step on OneFlow 0.9.0.

OneFlow joins its job as it is imported. So `backend`, `checks`, `engine`, `runtime` and `support`
may be imported at any time, and the other modules only after `runtime.start_oneflow`.
"""
