"""The data-parallel backbone on a device, and its gradient's way between ranks."""
