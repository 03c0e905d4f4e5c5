"""Everything about logs: estimators, intervals and improvement."""
