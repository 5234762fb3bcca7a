"""From files of any layout to the trajectories that they hold."""
