"""What every layer needs from the machine: errors, paths, remote files, CPU and memory limits, and child processes."""
