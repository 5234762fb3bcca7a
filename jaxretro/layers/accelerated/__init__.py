"""The paths for NVIDIA GPUs, and their trials. A CPU imports none of this."""
