"""What a program should give: its values on one device, and their rounding noise."""
