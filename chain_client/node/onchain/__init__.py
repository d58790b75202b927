"""The node's transactions: ticks, joins and witnesses, and the balance that pays for them."""
