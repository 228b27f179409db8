"""What the HTML pages share. Each is one file that asks the network for nothing."""
