"""What has nothing to do with simulators: errors, files, settings, devices and compilation."""
