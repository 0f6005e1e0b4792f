"""The machine around a command: files, the terminal, devices, the cluster and downloads."""
