"""Networks, written for one device.

Shape legend: B rows, L tokens in a row, K predicted positions in a row, D width, N heads, H head width, V vocabulary.
"""
