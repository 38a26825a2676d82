"""Prompts for --load. They are prose, as random tokens would give experts and drafters work unlike any user's."""

import random

_SENTENCES = (
    "The harbour town grew around a salt market, and its streets still follow the paths that the carts once took.",
    "Explain why a hash table slows down as it fills, and what doubling its size costs over many insertions.",
    "A baker who wants an open crumb keeps the dough wet, folds it gently and lets it rise overnight in the cold.",
    "If a train covers 180 kilometres in two and a quarter hours, its average speed is 80 kilometres an hour.",
    "Write a Python function that reads a list of orders and returns the total for each customer, largest first.",
    "Glaciers carve wide valleys with flat floors, whereas rivers cut narrow ones that are shaped like a wedge.",
    "She found the letter behind the dresser, read it twice by the window, and decided to tell no one until spring.",
    "When a central bank raises its rate, loans become dearer, spending slows, and prices rise less quickly.",
    "The query joins the invoices to the payments and keeps only the rows for which no payment has been made.",
    "Vaccines show the immune system a harmless part of a germ, so that it answers faster when the real one comes.",
    "Compare the two offers in a table, with the rent, the distance to work and the length of the lease for each.",
    "In the second movement the cellos take up the theme, while the woodwinds answer them a fifth higher.",
    "A tenant may end the agreement with one month's notice, provided that the notice is given in writing.",
    "The telescope gathers light for hours, because the galaxies that it looks for are far too faint for the eye.",
    "Translate the following note into French, and keep its tone friendly: the meeting has moved to Thursday.",
    "The test fails only when two threads write to the queue at once, which suggests that a lock is missing.",
)


def prompt_of(tokens: int, chance: random.Random) -> str:
    """A word is at least one token, so it is long enough for the server to cut to that length."""
    words: list[str] = []
    while len(words) < tokens:
        words += chance.choice(_SENTENCES).split()
    return " ".join(words[:tokens])
