"""The host: files, text, threads, the console, CPUs, memory and GPUs."""
