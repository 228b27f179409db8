"""Statistics of scored pairs: error rates, their intervals, and the rates of groups."""
