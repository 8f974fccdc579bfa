"""The prompts that generation is timed on when no file is named: four each of code, arithmetic and prose."""

PROMPTS = [
    "Write a Python function that returns the longest run of equal items in a list, with a docstring.",
    "Write a Python class for a queue of fixed capacity, with push, pop and len.",
    "Write a Python script that counts the words in a text file and prints the ten commonest.",
    "Write a Python function that checks whether the brackets in a string are balanced, and explain it.",
    "A ferry carries 48 cars a trip and makes 7 trips a day. How many cars does it carry in two weeks? "
    "Work it out step by step.",
    "Noor buys 3 notebooks at $4 each and 5 pens at $2 each, and pays with a $50 note. What is her change? "
    "Show your work.",
    "A tank holds 600 litres and is one third full. A pump adds 25 litres a minute. "
    "How long until it is full? Explain each step.",
    "An orchard has 12 rows of 15 trees. A fifth of them are pear trees and the rest are apple trees. "
    "How many apple trees are there? Show your work.",
    "Explain to a ten-year-old why the Moon seems to change its shape.",
    "Write a polite email that asks a landlord to repair a leaking tap.",
    "Compare travelling by train and by plane, and say when each is the better choice.",
    "Tell a short story about a lighthouse keeper who finds a map.",
]
