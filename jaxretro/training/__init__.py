"""One trainer for every simulator and objective."""
